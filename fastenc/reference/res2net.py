"""The Res2Net chain: y₀ = x₀, y₁ = f₁(x₁), yᵢ = fᵢ(xᵢ + yᵢ₋₁), with fᵢ = norm ∘ relu ∘ convᵢ."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fastenc.layout import Layout
from fastenc.parameters import BatchNorm, Dense
from fastenc.reference.batch_norm import batch_norm
from fastenc.reference.conv1d import convolve, tap_rows


def chain(x: Tensor, steps: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    first, *rest = x.chunk(len(steps) + 1, 1)
    outputs = [first]
    for part, step in zip(rest, steps, strict=True):
        outputs.append(step(part if len(outputs) == 1 else part + outputs[-1]))
    return torch.cat(outputs, 1)


def res2net(
    x: Tensor,
    layout: Layout,
    layers: tuple[Dense, ...],
    norms: tuple[BatchNorm, ...],
    dilation: int,
    pending: BatchNorm | None,
) -> Tensor:
    rows = tap_rows(layout, layout, layers[0].weight.shape[2], dilation, reflect=True)

    def step(layer: Dense, norm: BatchNorm, v: Tensor) -> Tensor:
        windows = v.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        return batch_norm(convolve(windows, layer, relu=True), norm)

    return chain(batch_norm(x, pending), [partial(step, *pair) for pair in zip(layers, norms, strict=True)])
