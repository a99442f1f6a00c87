"""The TDNN block, and the wrappers that give SpeechBrain's checkpoints their `conv.conv` and `norm.norm` keys."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastenc import ops
from fastenc.errors import InputError
from fastenc.models import children
from fastenc.models.checks import check_at_least, check_multiple
from fastenc.models.ecapa.clips import Clips, Frames, call_block, call_pointwise, enter
from fastenc.parameters import BatchNorm, Dense
from fastenc.reference.conv1d import reflect_index


class Conv1d(nn.Module):
    """A convolution over (batch, channels, time) that mirrors each clip's ends to keep its length."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        check_at_least(1, kernel_size=kernel_size, dilation=dilation)
        check_multiple("in_channels", in_channels, "groups", groups)
        check_multiple("out_channels", out_channels, "groups", groups)
        self.in_channels, self.kernel_size, self.dilation, self.stride = in_channels, kernel_size, dilation, 1
        self.padding, self.padding_mode = "same", "reflect"
        self.conv = nn.Conv1d(in_channels, out_channels, kernel_size, dilation=dilation, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        width, pad = x.shape[2], self.dilation * (self.kernel_size - 1) // 2
        clips: Clips | None = children.handed(self)
        check_reflection(width, pad)
        if (self.padding, self.padding_mode) != ("same", "reflect"):
            raise InputError(
                f"padding is {self.padding!r} by {self.padding_mode!r}; expected 'same' by 'reflect'"
            )
        if clips is None or not clips.ragged:
            return self.conv(nn.functional.pad(x, (pad, pad), "reflect") if pad else x)
        t = reflect_index(torch.arange(-pad, width + pad, device=x.device), clips.frames.lengths[:, None])
        return self.conv(x.gather(2, t[:, None].expand(-1, x.shape[1], -1)))


class BatchNorm1d(nn.Module):
    """BatchNorm over axis 1, or over the last axis unless `skip_transpose`."""

    def __init__(self, input_size: int, skip_transpose: bool = True) -> None:
        super().__init__()
        self.skip_transpose = skip_transpose
        self.norm = nn.BatchNorm1d(input_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.skip_transpose else self.norm(x.transpose(1, -1)).transpose(1, -1)


class TDNNBlock(nn.Module):
    """Convolution, activation, BatchNorm and channel dropout, on (batch, channels, time)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        dilation: int,
        activation: Callable[[], nn.Module] = nn.ReLU,
        groups: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self._in_channels = in_channels
        self.conv = Conv1d(in_channels, out_channels, kernel_size, dilation, groups)
        self.activation = activation()
        self.norm = BatchNorm1d(out_channels)
        self.dropout = nn.Dropout1d(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return _tdnn(self, enter(self, x, self._in_channels), defer=False).batch(like=x)


def check_reflection(width: int, pad: int) -> None:
    if width <= pad:
        raise InputError(
            f"x has {width} frames; expected more than {pad}, which a convolution mirrors at each end"
        )


def convolution_of(wrapper: object, channels: int) -> Dense | None:
    """The parameters of a stock wrapper around a stock convolution of `channels` inputs."""
    if not children.stock(wrapper, Conv1d) or (wrapper.padding, wrapper.padding_mode) != ("same", "reflect"):
        return None
    inner = wrapper.conv
    layer = children.convolution_of(inner, nn.Conv1d, plain=False)
    if layer is None or (*inner.kernel_size, *inner.dilation) != (wrapper.kernel_size, wrapper.dilation):
        return None
    return layer if layer.weight.shape[1] * inner.groups == channels else None


def pointwise_of(wrapper: object, channels: int) -> Dense | None:
    """The same, as a Linear, if it is one."""
    layer = convolution_of(wrapper, channels)
    return layer.pointwise() if layer is not None and layer.weight.shape[1:] == (channels, 1) else None


def norm_of(wrapper: object, channels: int) -> BatchNorm | None:
    if children.stock(wrapper, BatchNorm1d) and wrapper.skip_transpose:
        return children.batch_norm_of(wrapper.norm, channels)
    return None


def ending_of(block: TDNNBlock, channels: int) -> BatchNorm | None:
    """The block's BatchNorm, if that and a ReLU are all that follows its convolution."""
    if children.stock(block.activation, nn.ReLU) and children.dropout_of(block.dropout, nn.Dropout1d) == 0:
        return norm_of(block.norm, channels)
    return None


def convolve(wrapper: Conv1d, x: Frames, relu: bool = False, norm: BatchNorm | None = None) -> Frames:
    layer = convolution_of(wrapper, x.rows.shape[1])
    if layer is None:
        assert not relu
        return call_block(wrapper, Conv1d, x)
    reach = wrapper.dilation * (wrapper.kernel_size - 1)
    check_reflection(x.clips.width, reach // 2)
    clips = x.clips.shortened(reach % 2)
    rows = ops.conv1d(
        x.settled(), x.clips.frames, clips.frames, layer, wrapper.dilation, reflect=True, relu=relu, norm=norm
    )
    return Frames(rows, clips)


def finish(block: TDNNBlock, x: Frames, activated: bool) -> Frames:
    """What follows the convolution, module by module."""
    if not activated:
        x = call_pointwise(block.activation, x)
    wrapper = block.norm
    if (norm := norm_of(wrapper, x.rows.shape[1])) is not None:
        x = Frames(x.rows, x.clips, norm)
    elif (
        children.stock(wrapper, BatchNorm1d)
        and children.stock(wrapper.norm, nn.BatchNorm1d)
        and x.clips.frames.dense
    ):
        x = Frames(children.call(wrapper.norm, x.rows), x.clips)  # Batch statistics, with no transposes.
    else:
        x = call_pointwise(wrapper, x)
    return x if children.dropout_of(block.dropout, nn.Dropout1d) == 0 else call_pointwise(block.dropout, x)


def _tdnn(block: TDNNBlock, x: Frames, defer: bool) -> Frames:
    layer = convolution_of(block.conv, x.rows.shape[1])
    if layer is not None and (norm := ending_of(block, len(layer.bias))) is not None:
        if defer and layer.weight.shape[2] == 1:
            return Frames(convolve(block.conv, x, relu=True).rows, x.clips, norm)
        return convolve(block.conv, x, relu=True, norm=norm)
    relu = layer is not None and children.stock(block.activation, nn.ReLU)
    return finish(block, convolve(block.conv, x, relu), activated=relu)


def tdnn(block: nn.Module, x: Frames, defer: bool = False) -> Frames:
    """Run a child TDNN block. With `defer`, a 1 × 1 convolution stays a plain GEMM and leaves its norm pending."""
    return _tdnn(block, x, defer) if children.stock(block, TDNNBlock) else call_block(block, TDNNBlock, x)
