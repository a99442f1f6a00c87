// The CUDA kernel's interface. Both functions act on the current device.
#pragma once

#include "framing.h"

namespace fastenc {

#ifdef FASTENC_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

// False when the driver is too old for this build, or the build has no code for the device.
bool load_kernels();

void launch_kernel(const Launch& launch, std::uintptr_t stream);

}  // namespace fastenc
