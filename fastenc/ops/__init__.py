"""The operations that models are made of. Each settles its dtypes, then runs as a kernel or as its reference."""

from fastenc.ops.dense import conv1d, linear
from fastenc.ops.tdnn import attentive_pool, excite, moments, pooling_hidden, res2net
from fastenc.ops.transformer import (
    add_positions,
    assemble,
    block_attention,
    feed_forward,
    layer_norm,
    project_norm,
    qkv,
    subsample,
    take_rows,
)

__all__ = [
    "add_positions",
    "assemble",
    "attentive_pool",
    "block_attention",
    "conv1d",
    "excite",
    "feed_forward",
    "layer_norm",
    "linear",
    "moments",
    "pooling_hidden",
    "project_norm",
    "qkv",
    "res2net",
    "subsample",
    "take_rows",
]
