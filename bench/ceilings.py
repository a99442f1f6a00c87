"""The fastest that PyTorch multiplies and copies on this machine."""

from functools import cache

import torch

from bench.harness import DEVICE, GPU, finished, seconds, sized
from bench.machine import native_bf16
from fastenc.testing.contract import tf32


@cache
def gemm(precision):
    """A call, and the FLOPs that it does."""
    side = sized(8192, 1536, 64)
    dtype = torch.bfloat16 if precision == "bf16" and native_bf16() else torch.float32
    a, b, out = (torch.randn(side, side, device=DEVICE, dtype=dtype) for _ in range(3))

    def blas():
        # Convolutions use TF32 by default, so a floor in fp32 has to allow it.
        with torch.autocast(DEVICE.type, enabled=False), tf32(convolutions=True, matmuls=GPU):
            torch.mm(a, b, out=out)

    def onednn():
        with torch.autocast(DEVICE.type, enabled=False):
            torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")

    # Which library wins depends on the CPU's maker.
    calls = [finished(blas)] + [onednn] * (not GPU and torch.backends.mkldnn.is_available())
    return min(calls, key=lambda call: min(seconds(call) for _ in range(4))), 2 * side**3


@cache
def copy():
    """A call, and the bytes that it reads and writes."""
    source, target = (torch.rand(1 << sized(28, 25, 12), device=DEVICE) for _ in range(2))
    return finished(lambda: target.copy_(source)), 2 * source.nbytes
