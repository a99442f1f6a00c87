"""The attention's input side: out = norm(x) @ [Wq; Wk; Wv].T + [bq; bk; bv], with an optional LayerNorm."""

import torch
from torch import Tensor

from fastenc.parameters import Dense, LayerNorm
from fastenc.reference.layer_norm import layer_norm
from fastenc.reference.linear import linear


def qkv(
    x: Tensor, norm: LayerNorm | None, query: Dense, key: Dense, value: Dense, dtype: torch.dtype
) -> Tensor:
    joined = Dense(*(torch.cat(parts) for parts in zip(query, key, value, strict=True)))
    return linear(layer_norm(x, None, norm, False, dtype), joined)
