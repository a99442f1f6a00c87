"""Convolutional subsampling: square strided convolutions over (time, frequency), each with ReLU, then a Linear."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.layout import Layout
from fastenc.parameters import Dense
from fastenc.reference import host
from fastenc.reference.linear import linear


def receptive_field(sizes: list[int], strides: tuple[int, ...]) -> tuple[int, int]:
    """How many input rows one output frame reads, and how far apart two frames lie."""
    window, hop = 1, 1
    for size, stride in zip(sizes, strides, strict=True):
        window, hop = window + (size - 1) * hop, hop * stride
    return window, hop


def _end_to_end(x: Tensor, source: Layout, target: Layout, hop: int, gap: int) -> tuple[Tensor, Tensor]:
    """All items as one sequence, `gap` spoilt frames apart, and where the target's rows fall in its output."""
    if target.pitch:
        spaced = Layout.uniform(target.items, target.pitch + gap, x.device)
    else:
        lengths = target.lengths + gap
        spaced = Layout(lengths.cumsum(0) - lengths, lengths, target.rows + gap * target.items, 0, 0, False)
    item = spaced.item[:, None]
    t = spaced.position[:, None] * hop + torch.arange(hop, device=x.device)
    rows = source.starts[item] + t.minimum(source.lengths[item] - 1)
    # Padding is never read: a NaN there would reach the weights' gradients.
    sequence = torch.where((source.lengths[item] > 0)[..., None], x[rows], 0).flatten(0, 1)
    return sequence, spaced.starts[target.item] + target.position


def subsample(
    x: Tensor,
    layouts: tuple[Layout, ...],
    convolutions: tuple[Dense, ...],
    strides: tuple[int, ...],
    out: Dense,
) -> Tensor:
    source, target, dtype = layouts[0], layouts[-1], x.dtype
    x = x.to(host.product_dtype(x))
    window, hop = receptive_field([layer.weight.shape[-1] for layer in convolutions], strides)
    layers = [layer.to(x.dtype) for layer in convolutions]
    layers = [Dense(weight.contiguous(memory_format=torch.channels_last), bias) for weight, bias in layers]
    channels, out = len(out.bias), out.to(x.dtype)

    def encode(images: Tensor) -> Tensor:
        y = images[..., None].permute(0, 3, 1, 2)
        for layer, stride in zip(layers, strides, strict=True):
            y = F.conv2d(y, *layer, stride).relu_()
        return linear(y.transpose(1, 2).flatten(2).flatten(0, 1), out)

    frames = host.slab(x, target.rows, hop * x.shape[1] * channels // 4)
    if source.dense and source.pitch == window:  # Already cut into one window a frame.
        return host.join([encode(part) for part in x.unflatten(0, (-1, window)).split(frames)]).to(dtype)
    gap = (window - 1) // hop
    sequence, wanted = _end_to_end(x, source, target, hop, gap)
    firsts = range(0, len(sequence) - gap * hop, frames * hop)
    slabs = [encode(sequence[None, first : first + (frames - 1) * hop + window]) for first in firsts]
    return host.join(slabs).index_select(0, wanted).to(dtype)
