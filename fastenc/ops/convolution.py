"""Convolutions over time. They compute in autocast's dtype, and return the residual's."""

from torch import Tensor

from fastenc.layout import Layout
from fastenc.ops.dense import linear, operand
from fastenc.ops.dispatch import run
from fastenc.ops.library import register
from fastenc.parameters import BatchNorm, Dense
from fastenc.reference.conv1d import conv1d as _conv1d

register(_conv1d)


def conv1d(
    x: Tensor,
    source: Layout,
    target: Layout,
    layer: Dense,
    dilation: int = 1,
    *,
    reflect: bool = False,
    relu: bool = False,
    norm: BatchNorm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + norm(relu(layer(x)))`, centred, and grouped if the weight is narrower than `x`."""
    if layer.weight.shape[1:] == (x.shape[1], 1) and norm is None:
        return linear(x, layer.pointwise(), convolution=True, relu=relu, residual=residual)
    return run(_conv1d, operand(x), source, target, layer, dilation, reflect, relu, norm, residual)
