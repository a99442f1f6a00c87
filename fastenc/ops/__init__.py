"""The operations that models are made of. Each settles its dtypes, then runs as a kernel or as its reference."""

from fastenc.ops.beats import add_norm, kaldi_fbank, mlp, patch_embed, position_conv, relative_attention
from fastenc.ops.convolution import batch_norm, conv1d
from fastenc.ops.dense import dropout, linear
from fastenc.ops.dispatch import fuses, recording
from fastenc.ops.tdnn import (
    attentive_pool,
    excite,
    moments,
    pooling_hidden,
    pooling_layer,
    rectify,
    res2net,
    res2net_steps,
    squeeze_excite,
    statistics,
)
from fastenc.ops.transformer import (
    add_positions,
    assemble,
    block_attention,
    carry,
    feed_forward,
    layer_norm,
    project_norm,
    qkv,
    self_attention,
    subsample,
    take_rows,
)
from fastenc.ops.waveform import encode_waveform

__all__ = [
    "add_norm",
    "add_positions",
    "assemble",
    "attentive_pool",
    "batch_norm",
    "block_attention",
    "carry",
    "conv1d",
    "dropout",
    "encode_waveform",
    "excite",
    "feed_forward",
    "fuses",
    "kaldi_fbank",
    "layer_norm",
    "linear",
    "mlp",
    "moments",
    "patch_embed",
    "pooling_hidden",
    "pooling_layer",
    "position_conv",
    "project_norm",
    "qkv",
    "recording",
    "rectify",
    "relative_attention",
    "res2net",
    "res2net_steps",
    "self_attention",
    "squeeze_excite",
    "statistics",
    "subsample",
    "take_rows",
]
