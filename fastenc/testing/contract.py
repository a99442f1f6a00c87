"""The numerical contract's measure and limits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

OP_TOLERANCE = 1e-5
MODEL_TOLERANCE = 1e-4


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error. It is infinite if the shapes differ or anything is NaN."""
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-300)
    return float(error.nan_to_num(torch.inf, torch.inf))


@contextmanager
def tf32(*, convolutions: bool, matmuls: bool) -> Iterator[None]:
    """Set both TF32 switches, and put them back as they were."""
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = convolutions, matmuls
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before
