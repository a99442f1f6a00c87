"""Swap streams' contexts with a layer's input: x[spare rows] = contexts[slots]; contexts[slots] = x[newest].

x: (rows, D), whose last len(slots) rows are spare; contexts: (capacity + 1, D). Slots are distinct or negative,
and the `newest` row of a stream that has a slot is never a spare one.

A program owns some channels of one stream.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastenc.kernels import common
from fastenc.kernels.runtime import cdiv, launch

_CHANNELS = 256


@triton.jit(do_not_specialize=["first_spare"])
def _carry(
    x: tl.tensor,
    contexts: tl.tensor,
    slots: tl.tensor,
    newest: tl.tensor,
    first_spare: int,
    D: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    stream, c = common.item_channels(D, BC)
    slot = tl.load(slots + stream)
    live = (c < D) & (slot >= 0)
    old = tl.load(contexts + slot * D + c, mask=live, other=0.0)
    new = tl.load(x + tl.load(newest + stream) * D + c, mask=live)
    tl.store(x + (first_spare + stream) * D + c, old, mask=c < D)
    tl.debug_barrier()  # The load and the store of a context need not fall to the same thread.
    tl.store(contexts + slot * D + c, new, mask=live)


def carry(x: Tensor, contexts: Tensor, slots: Tensor, newest: Tensor) -> Tensor:
    width = x.shape[1]
    grid = (len(slots) * cdiv(width, _CHANNELS),)
    launch(_carry, grid, x, contexts, slots, newest, len(x) - len(slots), D=width, BC=_CHANNELS, num_warps=1)
    return x
