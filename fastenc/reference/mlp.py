"""out = dropout(activation(x @ W₁.T + b₁)) @ W₂.T + b₂."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.parameters import Dense
from fastenc.reference import host
from fastenc.reference.linear import linear, linear_gelu


def _swish_gated(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * F.silu(gate)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_accurate": lambda x: F.gelu(x, approximate="tanh"),
    "tanh": torch.tanh,
    "linear": lambda x: x,
    "glu": _swish_gated,
}


def mlp(x: Tensor, expand: Dense, contract: Dense, activation: str, dropout: float) -> Tensor:
    dtype = host.product_dtype(x)
    expand, contract = expand.to(dtype), contract.to(dtype)
    slabs = []
    for part in x.to(dtype).split(host.slab(x, len(x), len(expand.bias) // 2)):
        hidden = (
            linear_gelu(part, expand)
            if activation == "gelu"
            else ACTIVATIONS[activation](linear(part, expand))
        )
        slabs.append(linear(F.dropout(hidden, dropout), contract))
    return host.join(slabs).to(x.dtype)
