"""Positional encoding: out[r] = x[r] · scale + sinusoid(position[r])."""

import torch
from torch import Tensor

from fastenc.layout import readable
from fastenc.precision import cast, wide


def _sinusoids(positions: Tensor, frequencies: Tensor) -> Tensor:
    # fp32 at every precision: models were trained on these rounded angles, and exact ones drift from them.
    angles = positions.float()[:, None] * frequencies
    return torch.view_as_real(torch.complex(angles.sin(), angles.cos())).flatten(1)


def add_positions(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    if readable(positions) and len(positions) > 256:
        distinct, which = positions.unique(return_inverse=True)  # Items and overlapping blocks repeat them.
        encoding = _sinusoids(distinct, frequencies).index_select(0, which)
    else:
        encoding = _sinusoids(positions, frequencies)
    return cast(cast(encoding, wide(x.dtype)).add_(x, alpha=scale), x.dtype)
