"""Linear layers and convolutions over time. They compute in autocast's dtype, and return the residual's."""

from torch import Tensor

from fastenc.layout import Layout
from fastenc.ops.dispatch import run
from fastenc.parameters import BatchNorm, Dense
from fastenc.precision import cast, compute_dtype
from fastenc.reference.conv1d import conv1d as _conv1d
from fastenc.reference.linear import linear as _linear


def operand(x: Tensor) -> Tensor:
    """Rows in the compute dtype, each contiguous."""
    x = cast(x, compute_dtype(x))
    return x if x.stride(1) == 1 and x.stride(0) >= x.shape[1] else x.contiguous()


def linear(
    x: Tensor, layer: Dense, *, convolution: bool = False, relu: bool = False, residual: Tensor | None = None
) -> Tensor:
    """`residual + relu(layer(x))`. Standing for a `convolution`, it follows cuDNN's TF32 switch."""
    return run(_linear, operand(x), layer, convolution, relu, residual)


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
