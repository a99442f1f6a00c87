"""The op of ConvEncoder."""

from torch import Tensor

from fastenc.ops.dense import operand
from fastenc.ops.dispatch import over, run
from fastenc.ops.library import register
from fastenc.reference.encode_waveform import encode_waveform as _encode_waveform

register(_encode_waveform)


def encode_waveform(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """(batch, samples) to (batch, channels, frames) through (channels, 1, size) filters and a ReLU."""
    args = operand(x), weight.contiguous(), stride
    return run(_encode_waveform, *args, limits=lambda k: over("the kernel size", weight.shape[2], k.MAX_SIZE))
