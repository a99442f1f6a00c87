"""BatchNorm with running statistics, on rows × channels."""

import torch
from torch import Tensor

from fastenc.parameters import BatchNorm
from fastenc.precision import wide


def scale_and_shift(norm: BatchNorm) -> tuple[Tensor, Tensor]:
    dtype = wide(norm.weight.dtype)
    scale = norm.weight.to(dtype) * (norm.variance.to(dtype) + norm.eps).rsqrt()
    return scale, torch.addcmul(norm.bias.to(dtype), norm.mean.to(dtype), scale, value=-1)


def batch_norm(x: Tensor, norm: BatchNorm | None) -> Tensor:
    if norm is None:
        return x
    scale, shift = scale_and_shift(norm)
    return torch.addcmul(shift, x, scale).to(x.dtype)
