"""out = LayerNorm(patch @ W.T + b), for a spectrogram's square patches, by time and then by frequency."""

import torch
from torch import Tensor

from fastenc.parameters import Dense, LayerNorm
from fastenc.reference.layer_norm import layer_norm
from fastenc.reference.linear import linear


def patch_embed(
    frames: Tensor, weight: Tensor, bias: Tensor | None, norm: LayerNorm | None, dtype: torch.dtype
) -> Tensor:
    side = weight.shape[-1]
    patches = frames.to(dtype).unfold(0, side, side).unfold(1, side, side).reshape(-1, side * side)
    layer = Dense(weight.flatten(1), weight.new_zeros(len(weight)) if bias is None else bias)
    return layer_norm(linear(patches, layer, convolution=True), None, norm, False, dtype)
