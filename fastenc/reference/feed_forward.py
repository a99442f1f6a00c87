"""out = residual + dropout(dropout(relu(x @ W₁.T + b₁)) @ W₂.T + b₂)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.parameters import Dense
from fastenc.precision import cast
from fastenc.reference import host
from fastenc.reference.linear import linear, splits_by_thread
from fastenc.reference.project_norm import project_add


def _by_thread(x: Tensor, expand: Dense, contract: Dense, residual: Tensor) -> Tensor:
    """Each thread takes its own hidden units through both products, so they never leave its cache."""
    parts, width = torch.get_num_threads(), x.shape[1]
    first, second = (
        expand.weight.view(parts, -1, width).mT,
        contract.weight.view(width, parts, -1).permute(1, 2, 0),
    )
    hidden = torch.baddbmm(expand.bias.view(parts, 1, -1), x.expand(parts, -1, -1), first).relu_()
    return cast(torch.bmm(hidden, second).sum(0).add_(contract.bias).add_(residual), residual.dtype)


def feed_forward(
    x: Tensor, expand: Dense, contract: Dense, residual: Tensor, dropout: tuple[float, float]
) -> Tensor:
    dtype = host.product_dtype(x)
    expand, contract = expand.to(dtype), contract.to(dtype)
    if (
        not any(dropout)
        and splits_by_thread(x, expand.weight)
        and host.cpu_inference(x, *expand, *contract, residual)
    ):
        return _by_thread(x, expand, contract, residual)

    def part(rows: Tensor, skip: Tensor) -> Tensor:
        hidden = linear(cast(rows, dtype), expand, relu=True)
        return project_add(
            F.dropout(hidden, dropout[0]) if dropout[0] else hidden, contract, skip, dropout[1]
        )

    size = host.slab(x, x.shape[0], expand.bias.shape[0] // 2)
    return (
        part(x, residual)
        if size >= x.shape[0]
        else torch.cat([*map(part, x.split(size), residual.split(size))])
    )
