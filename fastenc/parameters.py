"""The parameters that ops take. Each holds a layer's live tensors, never copies of them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Dense(NamedTuple):
    """A linear or convolutional layer, with the weight in PyTorch's own shape."""

    weight: Tensor
    bias: Tensor

    def to(self, dtype: torch.dtype) -> "Dense":
        if self.weight.dtype == self.bias.dtype == dtype:
            return self
        return Dense(self.weight.to(dtype), self.bias.to(dtype))

    def for_dot(self, dtype: torch.dtype) -> "Dense":
        """For a kernel, which needs the weight in the dot's dtype but reads any bias."""
        return self if self.weight.dtype == dtype else Dense(self.weight.to(dtype), self.bias)

    def pointwise(self) -> "Dense":
        """A convolution of size 1 as a Linear."""
        return Dense(self.weight.squeeze(2), self.bias)


class BatchNorm(NamedTuple):
    """BatchNorm with running statistics: a scale and a shift per channel."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float
