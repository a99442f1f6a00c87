"""out = residual + dropout(dropout(relu(x @ W₁.T + b₁)) @ W₂.T + b₂)."""

import torch.nn.functional as F
from torch import Tensor

from fastenc.parameters import Dense
from fastenc.reference import host
from fastenc.reference.linear import linear
from fastenc.reference.project_norm import project_add


def feed_forward(
    x: Tensor, expand: Dense, contract: Dense, residual: Tensor, dropout: tuple[float, float]
) -> Tensor:
    dtype = host.product_dtype(x)
    expand, contract = expand.to(dtype), contract.to(dtype)
    size = host.slab(x, len(x), len(expand.bias) // 2)
    slabs = []
    for part, skip in zip(x.split(size), residual.split(size), strict=True):
        hidden = F.dropout(linear(part.to(dtype), expand, relu=True), dropout[0])
        slabs.append(project_add(hidden, contract, skip, dropout[1]))
    return host.join(slabs)
