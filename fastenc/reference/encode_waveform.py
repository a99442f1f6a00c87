"""A learned filterbank: out[b, c, t] = relu(Σ_k W[c, 0, k] · x[b, t · stride + k])."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc.precision import cast
from fastenc.reference import host

_SMALL = 1 << 16  # Outputs below this take less time than the views that follow.


def encode_waveform(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    dtype, (channels, _, size) = host.product_dtype(x), weight.shape
    weight, samples = cast(weight, dtype), cast(x, dtype)
    if not host.cpu_inference(x, weight) or x.numel() * channels < _SMALL * stride:
        return cast(F.conv1d(samples.unsqueeze(1), weight, stride=stride).relu_(), x.dtype)
    patches = samples.unfold(1, size, stride).mT.contiguous()
    weight = weight.transpose(0, 1)
    out = host.empty(x, len(x), channels, patches.shape[2])
    # Writing the output is the whole cost, so each slab takes its ReLU while it is still in the cache.
    clips = host.slab(x, len(x), out[0].numel())
    for frames, part in zip(patches.split(clips), out.split(clips), strict=True):
        if dtype == x.dtype:
            torch.bmm(weight.expand(len(part), -1, -1), frames, out=part).relu_()
        else:
            part.copy_(torch.bmm(weight.expand(len(part), -1, -1), frames).relu_())
    return out
