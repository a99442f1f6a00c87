"""Time fastenc beside its peers: outputs checked first, contenders interleaved, ceilings measured in the same run."""

import statistics
import time
from typing import NamedTuple

import torch

from fastenc.testing.contract import relative_error

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU = DEVICE.type == "cuda"
# A sanity check only; the tests hold the numerical contract.
AGREEMENT = {"fp32": 5e-3 if GPU else 1e-4, "bf16": 6e-2}


class Timing(NamedTuple):
    median: float
    spread: float  # Half the interquartile range, over the median.
    p99: float

    @staticmethod
    def of(samples):
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(
            median, (high - low) / 2 / median, statistics.quantiles(samples, n=100, method="inclusive")[-1]
        )


def finished(call):
    """`call`, waiting for the GPU."""

    def run():
        result = call()
        if GPU:
            torch.cuda.synchronize()
        return result

    return run


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def ceilings(precision):
    """Calls that do a known number of FLOPs, and that move a known number of bytes, as fast as PyTorch can."""
    side = 8192 if GPU else 2048
    dtypes = [torch.float32]
    if precision == "bf16" and (GPU or torch.cpu._is_avx512_bf16_supported()):
        dtypes = [torch.bfloat16]
    a, b, product = (torch.randn(side, side, device=DEVICE, dtype=dtypes[0]) for _ in range(3))
    source, target = (torch.ones(1 << (28 if GPU else 24), device=DEVICE) for _ in range(2))
    return {
        "gemm": (lambda: torch.mm(a, b, out=product), 2 * side**3),
        "copy": (lambda: target.copy_(source), 2 * source.nbytes),
    }


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else first_tensor(result[0])


def check_agreement(ours, peer, precision):
    error = relative_error(first_tensor(ours), first_tensor(peer))
    assert error <= AGREEMENT[precision], f"outputs differ by {error:.1e}"
