"""Attention within blocks. A block's last key is not its own context vector but the previous block's."""

import torch.nn.functional as F
from torch import Tensor

from fastenc.blocks import Spans
from fastenc.layout import take
from fastenc.reference import host


def block_attention(qkv: Tensor, spans: Spans, heads: int, dropout: float) -> Tensor:
    queries, keys, dtype = spans.queries, spans.keys, qkv.dtype
    width, height = qkv.shape[1] // 3, queries.longest
    q, kv = qkv.to(host.product_dtype(qkv)).split((width, 2 * width), 1)
    q = queries.pad(q[: queries.rows], height).unflatten(2, (heads, -1))
    mask = None
    if not (keys.even and keys.longest == height):
        kv, mask = take(kv, spans.key_rows), (spans.key_rows >= 0).view(-1, 1, 1, height)
    elif spans.context is not None:
        kv = kv.index_select(0, spans.key_rows)
    k, v = kv.view(-1, height, 2, heads, width // heads).unbind(2)
    y = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, dropout)
    y = queries.unpad(y.transpose(1, 2).flatten(2)).to(dtype)
    return y if len(y) == len(qkv) else F.pad(y, (0, 0, 0, len(qkv) - len(y)))
