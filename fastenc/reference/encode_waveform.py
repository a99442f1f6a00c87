"""A learned filterbank: out[b, c, t] = relu(Σ_k W[c, k] · x[b, t · stride + k])."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.reference import host

_SMALL = 1 << 13  # Outputs below this take less time than the views that follow.


def encode_waveform(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    dtype, (channels, size) = host.product_dtype(x), weight.shape
    weight = weight.to(dtype)
    if x.numel() * channels < _SMALL * stride or not host.cpu_inference(x, weight):
        return F.conv1d(x.to(dtype)[:, None], weight[:, None], stride=stride).relu_().to(x.dtype)
    patches = x.to(dtype).unfold(1, size, stride).mT.contiguous()
    out = host.empty(x, len(x), channels, patches.shape[2])
    # Writing the output is the whole cost, so each slab takes its ReLU while it is still in the cache.
    clips = host.slab(x, len(x), out[0].numel())
    for frames, part in zip(patches.split(clips), out.split(clips), strict=True):
        if dtype == x.dtype:
            torch.bmm(weight.expand(len(part), -1, -1), frames, out=part).relu_()
        else:
            part.copy_(torch.bmm(weight.expand(len(part), -1, -1), frames).relu_())
    return out
