"""The ops of ECAPA-TDNN. Activations are contiguous rows × channels, already in the compute dtype.

A `pending` BatchNorm belongs to the layer that made `x`. Its GEMM had no epilogue for it, so the op that reads
`x` next applies it.
"""

from types import ModuleType

from torch import Tensor

from fastenc.layout import Layout
from fastenc.ops.dispatch import over, run
from fastenc.parameters import BatchNorm, Dense
from fastenc.reference.attentive_pool import attentive_pool as _attentive_pool
from fastenc.reference.excite import excite as _excite
from fastenc.reference.moments import moments as _moments
from fastenc.reference.pooling_hidden import pooling_hidden as _pooling_hidden
from fastenc.reference.res2net import res2net as _res2net


def res2net(
    x: Tensor,
    layout: Layout,
    layers: tuple[Dense, ...],
    norms: tuple[BatchNorm, ...],
    dilation: int,
    pending: BatchNorm | None = None,
) -> Tensor:
    """The whole chain of convolutions, each with ReLU and BatchNorm. The steps share their shapes and epsilon."""
    width, _, taps = layers[0].weight.shape

    def limits(kernel: ModuleType) -> str | None:
        if taps % 2 == 0:
            return "the kernel size is even"
        halo = len(layers) * (taps // 2) * dilation
        return over("a step's width", width, kernel.MAX_WIDTH) or over("the halo", halo, kernel.MAX_HALO)

    return run(_res2net, x.contiguous(), layout, layers, norms, dilation, pending, limits=limits)


def moments(
    x: Tensor, layout: Layout, pending: BatchNorm | None = None, floor: float | None = None
) -> Tensor:
    """Each item's mean. With a `floor` for the variance, its standard deviation follows."""
    return run(_moments, x.contiguous(), layout, pending, floor)


def excite(
    x: Tensor,
    layout: Layout,
    hidden: Tensor,
    layer: Dense,
    pending: BatchNorm | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Gate each item's channels and add the residual. `residual` and `out` may be columns of a wider buffer."""
    if residual is not None and residual.stride(1) != 1:
        residual = residual.contiguous()
    return run(_excite, x.contiguous(), layout, hidden.contiguous(), layer, pending, residual, out)


def pooling_hidden(
    x: Tensor, layout: Layout, layer: Dense, pending: BatchNorm | None, norm: BatchNorm
) -> Tensor:
    """The pooling's hidden layer, where `layer.bias` has a row for each item."""
    return run(_pooling_hidden, x.contiguous(), layout, layer, pending, norm)


def attentive_pool(
    x: Tensor,
    layout: Layout,
    hidden: Tensor,
    layer: Dense,
    pending: BatchNorm | None,
    norm: BatchNorm | None,
    floor: float,
) -> Tensor:
    """Each item's attention-weighted mean and deviation, then `norm`."""
    args = x.contiguous(), layout, hidden.contiguous(), layer, pending, norm, floor
    return run(
        _attentive_pool, *args, limits=lambda k: over("the hidden size", hidden.shape[1], k.MAX_HIDDEN)
    )
