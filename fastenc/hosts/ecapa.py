"""SpeechBrain's ECAPA-TDNN and its building blocks, on fastenc."""

from collections.abc import Callable
from typing import Any

import speechbrain.lobes.models.ECAPA_TDNN as host  # type: ignore[import-untyped]
from torch import nn

from fastenc.hosts.hosted import Hosted, stands_in
from fastenc.models import children
from fastenc.models.ecapa import excitation, model, pooling, res2net, tdnn


def _channels(*path: str, scaled: Callable[[Any, int], int] = lambda _, width: width) -> Any:
    """The input width, which SpeechBrain records only on a convolution. Any will do if that was replaced."""

    def read(block: nn.Module) -> int | str:
        child: Any = block
        for name in path:
            child = None if child is None else child._modules.get(name)
        width = getattr(child, "in_channels", None)
        return "channels" if width is None else scaled(block, width)

    return property(read)


@stands_in(tdnn.TDNNBlock)
class TDNNBlock(Hosted, tdnn.TDNNBlock, host.TDNNBlock):
    _in_channels = _channels("conv")


@stands_in(res2net.Res2NetBlock)
class Res2NetBlock(Hosted, res2net.Res2NetBlock, host.Res2NetBlock):
    _in_channels = _channels("blocks", "0", "conv", scaled=lambda block, n: n * block.scale)


@stands_in(excitation.SEBlock)
class SEBlock(Hosted, excitation.SEBlock, host.SEBlock):
    _in_channels = _channels("conv1")


@stands_in(excitation.SERes2NetBlock)
class SERes2NetBlock(Hosted, excitation.SERes2NetBlock, host.SERes2NetBlock):
    _in_channels = _channels("tdnn1", "conv")


@stands_in(pooling.AttentiveStatisticsPooling)
class AttentiveStatisticsPooling(Hosted, pooling.AttentiveStatisticsPooling, host.AttentiveStatisticsPooling):
    _in_channels = _channels("tdnn", "conv", scaled=lambda block, n: n // 3 if block.global_context else n)


@stands_in(model.ECAPA_TDNN)
class ECAPA_TDNN(Hosted, model.ECAPA_TDNN, host.ECAPA_TDNN):
    _in_channels = _channels("blocks", "0", "conv")


# A block that the user puts in later is read as well.
for _block in TDNNBlock, Res2NetBlock, SEBlock, SERes2NetBlock, AttentiveStatisticsPooling:
    children.alias(_block._host, _block.__bases__[1])
children.alias(host.Conv1d, tdnn.Conv1d, lambda conv: conv.skip_transpose and not conv.unsqueeze)
children.alias(host.BatchNorm1d, tdnn.BatchNorm1d, lambda norm: not norm.combine_batch_time)
