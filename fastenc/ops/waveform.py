"""The op of ConvEncoder."""

from torch import Tensor

from fastenc.ops.dense import operand
from fastenc.ops.dispatch import over, run
from fastenc.ops.library import declare
from fastenc.reference.encode_waveform import encode_waveform as _encode_waveform

declare(
    _encode_waveform,
    lambda x, weight, stride: x.new_empty(
        x.shape[0], weight.shape[0], (x.shape[1] - weight.shape[2]) // stride + 1
    ),
)


def encode_waveform(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """(batch, samples) to (batch, channels, frames) through (channels, 1, size) filters and a ReLU."""
    args = operand(x), weight.contiguous(), stride
    return run(_encode_waveform, *args, limits=lambda k: over("the kernel size", weight.shape[2], k.MAX_SIZE))
