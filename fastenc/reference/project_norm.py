"""The attention's output side: total = residual[rows] + dropout(x[rows] @ W.T + b), and its LayerNorm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.layout import take
from fastenc.parameters import Dense, LayerNorm
from fastenc.reference.layer_norm import layer_norm
from fastenc.reference.linear import linear


def project_add(x: Tensor, layer: Dense, residual: Tensor, dropout: float) -> Tensor:
    if dropout:
        return (residual + F.dropout(linear(x, layer), dropout)).to(residual.dtype)
    return linear(x, layer, residual=residual)


def project_norm(
    x: Tensor,
    layer: Dense,
    residual: Tensor,
    rows: Tensor | None,
    norm: LayerNorm,
    dtype: torch.dtype,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    total = project_add(take(x, rows), layer, take(residual, rows), dropout)
    return total, layer_norm(total, None, norm, False, dtype)
