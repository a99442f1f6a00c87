"""out = activation(x @ W₁.T + b₁) @ W₂.T + b₂.

x, out: (rows, D); W₁: (H, D), or (2H, D) for "glu", whose second half gates its first; W₂: (D, H).

Both products are large, so they are `linear`'s. cuBLAS has an epilogue for ReLU, but only the tanh form of
GELU. The other activations are one pass between the products, in which a program owns a run of one row's
units.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastenc.kernels import common
from fastenc.kernels.activations import activate, sigmoid
from fastenc.kernels.linear import linear
from fastenc.kernels.runtime import cdiv, launch, tile_side
from fastenc.parameters import Dense


@triton.jit
def _activate(x: tl.tensor, out: tl.tensor, H: tl.constexpr, NAME: tl.constexpr, BN: tl.constexpr) -> None:
    row, n = common.item_channels(H, BN)
    if NAME == "glu":
        gate = common.load_vector(x + (2 * row + 1) * H, n, H)
        y = common.load_vector(x + 2 * row * H, n, H) * gate * sigmoid(gate)
    else:
        y = activate(common.load_vector(x + row * H, n, H), NAME)
    tl.store(out + row * H + n, y, mask=n < H)


def mlp(x: Tensor, expand: Dense, contract: Dense, activation: str, dropout: float) -> Tensor:
    assert not dropout
    hidden = linear(x, expand, convolution=False, relu=activation == "relu", residual=None)
    if activation not in ("relu", "linear"):
        units = contract.weight.shape[1]
        source, hidden = hidden, hidden.new_empty(len(x), units) if activation == "glu" else hidden
        side = min(1024, tile_side(units))
        launch(_activate, (len(x) * cdiv(units, side),), source, hidden, H=units, NAME=activation, BN=side)
    return linear(hidden, contract, convolution=False, relu=False, residual=None)
