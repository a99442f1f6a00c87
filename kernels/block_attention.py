"""Attention within blocks, with context vectors: out = softmax(q @ k.T / √d) @ v, per block and head.

qkv: (rows, 3 · heads · d); out: (rows, heads · d). A block is its frames and then its context vector. Every
row is a query. The keys are the frames and, in place of the block's own context, the previous block's, which
is read by index. So the mask is a count of keys, and upstream's row 0 is never stored.

A program owns one head of one block. Real blocks fit a single tile. Longer spans, such as a whole utterance
with `block_size=0`, are tiled in both directions under an online softmax.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastenc.blocks import Spans
from fastenc.kernels import common
from fastenc.kernels.runtime import cdiv, dot_precision, launch, tile_side

MAX_HEAD = 128


@triton.jit(do_not_specialize=["tiles"])
def _block_attention(
    qkv: tl.tensor,
    out: tl.tensor,
    queries: tl.tuple,
    key_counts: tl.tensor,
    contexts: tl.tensor,
    tiles: int,
    scale: float,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    CONTEXT_ROW: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    width: tl.constexpr = HEADS * HEAD
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    block, first = tile // tiles, tile % tiles * BM
    start, length = common.span(queries, block)
    if first < length:
        keys = tl.load(key_counts + block).to(tl.int32)
        i, d = first + tl.arange(0, BM), tl.arange(0, BK)
        qkv += head * HEAD
        q = common.load_tile(qkv + (start + i) * (3 * width), i < length, d, HEAD)
        peak, mass = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
        total = tl.zeros((BM, BK), tl.float32)
        for first_key in range(0, BN if ONE_TILE else keys, BN):
            j = first_key + tl.arange(0, BN)
            row = start + j
            if contexts is not None:
                row = tl.where(j == CONTEXT_ROW, tl.load(contexts + block), row)
            k = common.load_tile(qkv + row * (3 * width) + width, j < keys, d, HEAD)
            v = common.load_tile(qkv + row * (3 * width) + 2 * width, j < keys, d, HEAD)
            logits = common.dot(q, tl.trans(k), None, PRECISION) * (scale * common.LOG2_E)
            peak, decay, weights = common.softmax_step(
                peak, tl.where((j < keys)[None, :], logits, float("-inf"))
            )
            mass = mass * decay + tl.sum(weights, 1)
            total = common.dot(weights.to(v.dtype), v, total * decay[:, None], PRECISION)
        # With no keys the output is zero, as upstream's.
        y = tl.where(keys > 0, total / mass[:, None], 0.0)
        common.store_tile(out + (start + i) * width + head * HEAD, i < length, d, HEAD, y)


def block_attention(qkv: Tensor, spans: Spans, heads: int, dropout: float) -> Tensor:
    assert not dropout
    width = qkv.shape[1] // 3
    head, longest = width // heads, spans.queries.longest
    # Hopper's wgmma needs 64 rows; small blocks and wide fp32 heads do better with fewer.
    side = 32 if longest <= 32 or tile_side(head) * qkv.element_size() > 256 else 64
    tiles = cdiv(longest, side)
    out = qkv.new_empty(len(qkv), width)
    launch(
        _block_attention,
        (spans.queries.items * tiles * heads,),
        *(qkv, out, spans.queries.spans, spans.keys.lengths, spans.context, tiles, head**-0.5),
        HEADS=heads,
        HEAD=head,
        CONTEXT_ROW=None if spans.context is None else spans.queries.pitch - 1,
        ONE_TILE=tiles == 1,
        PRECISION=dot_precision(qkv.dtype, convolution=False),
        BM=side,
        BN=side,
        BK=tile_side(head),
        num_warps=side // 16,
        num_stages=1 if tiles == 1 or qkv.element_size() == 4 else 2,
    )
    return out
