"""Squeeze-excitation, and the residual block that ends with it."""

from collections.abc import Callable

from torch import Tensor, nn

from fastenc import ops
from fastenc.models import children
from fastenc.models.ecapa.clips import Frames, call_block, enter, leave
from fastenc.models.ecapa.res2net import Res2NetBlock, res2net
from fastenc.models.ecapa.tdnn import Conv1d, TDNNBlock, convolve, pointwise_of, tdnn


class SEBlock(nn.Module):
    """Scales each channel by a gate computed from the clip's mean."""

    def __init__(self, in_channels: int, se_channels: int, out_channels: int) -> None:
        super().__init__()
        self._in_channels = in_channels
        self.conv1 = Conv1d(in_channels, se_channels, 1)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = Conv1d(se_channels, out_channels, 1)
        self.sigmoid = nn.Sigmoid()

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return leave(_excite(self, enter(self, x, self._in_channels, lengths), None, None), x)


class SERes2NetBlock(nn.Module):
    """TDNN, Res2Net, TDNN and squeeze-excitation, around a residual connection."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        res2net_scale: int = 8,
        se_channels: int = 128,
        kernel_size: int = 1,
        dilation: int = 1,
        activation: Callable[[], nn.Module] = nn.ReLU,
        groups: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self._in_channels, self.out_channels = in_channels, out_channels
        self.tdnn1 = TDNNBlock(in_channels, out_channels, 1, 1, activation, groups, dropout)
        self.res2net_block = Res2NetBlock(out_channels, out_channels, res2net_scale, kernel_size, dilation)
        self.tdnn2 = TDNNBlock(out_channels, out_channels, 1, 1, activation, groups, dropout)
        self.se_block = SEBlock(out_channels, se_channels, out_channels)
        self.shortcut = Conv1d(in_channels, out_channels, 1) if in_channels != out_channels else None

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return leave(_se_res2net(self, enter(self, x, self._in_channels, lengths), None), x)


def _excite(block: SEBlock, x: Frames, residual: Tensor | None, out: Tensor | None) -> Frames:
    channels, layout = x.rows.shape[1], x.clips.frames
    squeeze = pointwise_of(block.conv1, channels)
    expand = squeeze and pointwise_of(block.conv2, len(squeeze.bias))
    usual = children.stock(block.relu, nn.ReLU) and children.stock(block.sigmoid, nn.Sigmoid)
    if usual and squeeze and expand and len(expand.bias) == channels:
        rows = ops.squeeze_excite(x.rows, layout, x.clips.valid, squeeze, expand, x.pending, residual, out)
        return Frames(rows, x.clips)
    gate = ops.moments(x.rows, x.clips.valid, x.pending)[..., None]
    for module in (block.conv1, block.relu, block.conv2, block.sigmoid):
        gate = children.call(module, gate)
    rows = x.settled() * gate[layout.item, :, 0].to(x.rows.dtype)
    return Frames(rows if residual is None else rows + residual, x.clips)


def _se_res2net(block: SERes2NetBlock, x: Frames, out: Tensor | None) -> Frames:
    x = Frames(x.settled(), x.clips)
    residual = x.rows if block.shortcut is None else convolve(block.shortcut, x).rows
    y = res2net(block.res2net_block, tdnn(block.tdnn1, x, defer=True))
    y = tdnn(block.tdnn2, y, defer=True)
    if children.stock(block.se_block, SEBlock):
        return _excite(block.se_block, y, residual, out)
    return Frames(call_block(block.se_block, SEBlock, y, lengths=True).rows + residual, x.clips)


def se_res2net(block: nn.Module, x: Frames, out: Tensor | None) -> Frames:
    """Run a child block. Where it can, it writes its rows to `out`."""
    if children.stock(block, SERes2NetBlock):
        return _se_res2net(block, x, out)
    return call_block(block, SERes2NetBlock, x, lengths=True)
