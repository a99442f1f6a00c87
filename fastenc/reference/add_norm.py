"""total = scale · residual + y, and its LayerNorm, as the residual stream and the next operand."""

import torch
from torch import Tensor

from fastenc.parameters import LayerNorm
from fastenc.reference.layer_norm import layer_norm


def add_norm(
    y: Tensor,
    residual: Tensor,
    scale: float,
    norm: LayerNorm | None,
    before: bool,
    dtypes: tuple[torch.dtype, torch.dtype],
) -> tuple[Tensor, Tensor]:
    # In 16 bits, `alpha` would be rounded, and every layer would err the same way.
    total = y + residual * scale if residual.element_size() == 2 else torch.add(y, residual, alpha=scale)
    normed = layer_norm(total, None, norm, False, dtypes[0])
    return (total.to(dtypes[0]) if before else normed), normed.to(dtypes[1])
