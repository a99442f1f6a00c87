#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "device.h"

namespace fastenc {
namespace {

constexpr int kBlock = 128;
constexpr int64_t kMaxBlocks = 1 << 20;

template <class Vector>
__global__ void __launch_bounds__(kBlock) frame_streams(const Launch launch) {
  const int64_t stride = int64_t{gridDim.x} * kBlock;
  for (int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x; thread < launch.threads;
       thread += stride) {
    run_thread<Vector>(launch, thread);
  }
}

const void* kernel_for(int size) {
  return with_vector(
      size, [](auto vector) { return reinterpret_cast<const void*>(&frame_streams<decltype(vector)>); });
}

}  // namespace

bool load_kernels() {
  // Loading a kernel on its first launch could synchronise, so all are loaded here.
  cudaFuncAttributes attributes;
  for (int size = 1; size <= kMaxVector; size *= 2) {
    if (cudaFuncGetAttributes(&attributes, kernel_for(size)) != cudaSuccess) return false;
  }
  return true;
}

void launch_kernel(const Launch& launch, std::uintptr_t stream) {
  const auto blocks = static_cast<unsigned>(std::min((launch.threads + kBlock - 1) / kBlock, kMaxBlocks));
  void* arguments[] = {const_cast<Launch*>(&launch)};
  const cudaError_t error = cudaLaunchKernel(kernel_for(launch.vector), dim3(blocks), dim3(kBlock), arguments,
                                             0, reinterpret_cast<cudaStream_t>(stream));
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("the framing kernel failed to launch: ") +
                             cudaGetErrorString(error));
  }
}

}  // namespace fastenc
