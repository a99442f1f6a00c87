"""Positional encoding: out[r] = x[r] · scale + sinusoid(position[r])."""

import torch
from torch import Tensor

from fastenc.precision import wide


def add_positions(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    # fp32 at every precision: models were trained on these rounded angles, and exact ones drift from them.
    angles = positions.float()[:, None] * frequencies
    encoding = torch.stack((angles.sin(), angles.cos()), 2).flatten(1)
    return torch.add(encoding.to(wide(x.dtype)), x, alpha=scale).to(x.dtype)
