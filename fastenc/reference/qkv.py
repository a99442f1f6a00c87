"""The attention's input side: out = norm(x) @ [Wq; Wk; Wv].T + [bq; bk; bv], with an optional LayerNorm."""

import torch
from torch import Tensor

from fastenc.parameters import Dense, LayerNorm
from fastenc.reference.layer_norm import layer_norm
from fastenc.reference.linear import linear
from fastenc.symbolic import symbolic

_CACHED_WIDTH = 512  # Up to here the joined weights stay in cache, and one call beats three.


def qkv(
    x: Tensor, norm: LayerNorm | None, query: Dense, key: Dense, value: Dense, dtype: torch.dtype
) -> Tensor:
    x = layer_norm(x, None, norm, False, dtype)
    if (
        x.is_cpu and not symbolic() and x.shape[1] > max(len(x), _CACHED_WIDTH)
    ):  # Less to copy than the weights.
        return torch.cat([linear(x, layer) for layer in (query, key, value)], 1)
    joined = Dense(*(torch.cat(parts) for parts in zip(query, key, value, strict=True)))
    return linear(x, joined)
