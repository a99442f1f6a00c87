"""Convolutional subsampling: square strided convolutions over (time, frequency), each with ReLU, then a Linear."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.layout import take
from fastenc.parameters import Dense
from fastenc.reference import host
from fastenc.reference.linear import linear


def receptive_field(convolutions: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """For (size, stride) pairs: how many input rows one output row reads, and how far apart two outputs lie."""
    window, hop = 1, 1
    for size, stride in convolutions:
        window, hop = window + (size - 1) * hop, hop * stride
    return window, hop


def _stage(x: Tensor, origins: Tensor, layers: list[tuple[Dense, int]], out: Dense | None) -> Tensor:
    """(rows, bins, channels) through convolutions. Each output row comes from its own window of rows."""
    window, _ = receptive_field([(layer.weight.shape[-1], stride) for layer, stride in layers])
    rows = torch.where(origins[:, None] < 0, -1, origins[:, None] + torch.arange(window, device=x.device))
    slabs = []
    for part in host.slabs(x, rows, 2 * x.shape[1] * len(layers[0][0].bias)):
        y = take(x.flatten(1), part.flatten()).view(*part.shape, *x.shape[1:]).permute(0, 3, 1, 2)
        for layer, stride in layers:
            y = F.conv2d(y, *layer, stride).relu_()
        slabs.append(y[:, :, 0].mT if out is None else linear(y.flatten(1), out))
    return host.join(slabs)


def subsample(
    x: Tensor,
    origins: tuple[Tensor, ...],
    convolutions: tuple[Dense, ...],
    strides: tuple[int, ...],
    out: Dense,
) -> Tensor:
    y = x.to(host.product_dtype(x))[..., None]
    layers = [
        (Dense(layer.weight.to(y.dtype, memory_format=torch.channels_last), layer.bias.to(y.dtype)), stride)
        for layer, stride in zip(convolutions, strides, strict=True)
    ]
    stages = [layers[:2], *([layer] for layer in layers[2:])]
    for stage, rows in zip(stages, origins, strict=True):
        y = _stage(y, rows, stage, out.to(y.dtype) if stage is stages[-1] else None)
    return y.to(x.dtype)
