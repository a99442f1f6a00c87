"""The gradients of ECAPA's ops, against the reference's in float64."""

import pytest
import torch

from fastenc import ops
from tests.support.ops import batch_norm, check_gradients, dense, every_dtype, every_layout, items


def finite(lengths, width, packed):
    """Backward sums over the padding, which the model therefore keeps finite."""
    x, layout = items(lengths, width, packed)
    return x.nan_to_num(7.0), layout


def convolution(dilation, reflect, relu):
    def op(x, source, target, layer, norm=None, skip=None):
        return ops.conv1d(
            x, source, target, layer, dilation, reflect=reflect, relu=relu, norm=norm, residual=skip
        )

    return op


@every_dtype
@pytest.mark.parametrize(
    ("packed", "reflect", "relu", "normed", "residual"),
    [(True, False, True, False, False), (False, False, False, False, True), (False, True, True, True, True)],
)
def test_conv1d(fused, dtype, packed, reflect, relu, normed, residual):
    x, layout = finite([131, 1, 20], 40, packed)
    extras = batch_norm(72) if normed else None, torch.randn(len(x), 72) if residual else None
    args = x, layout, layout, dense(72, 40, 3), *extras
    check_gradients(convolution(2, reflect, relu), *args, dtype=dtype, device=fused, rows=layout.inside)


@pytest.mark.parametrize("reflect", [False, True])
@pytest.mark.parametrize(("taps", "dilation", "groups"), [(5, 3, 1), (4, 1, 2), (2, 3, 1), (1, 1, 3)])
def test_conv1d_geometries(fused, reflect, taps, dilation, groups):
    lengths, lost = [66, 1, 2, 3, 5], (taps - 1) * dilation % 2
    (x, source), (_, target) = finite(lengths, 12, True), finite([max(1, n - lost) for n in lengths], 1, True)
    args = x, source, target, dense(18, 12 // groups, taps)
    check_gradients(convolution(dilation, reflect, False), *args, dtype=torch.float32, device=fused)


@every_dtype
@pytest.mark.parametrize("tanh", [False, True])
def test_batch_norm(fused, dtype, tanh):
    def op(x, norm):
        return ops.batch_norm(x, norm, tanh=tanh)

    check_gradients(op, torch.randn(150, 70), batch_norm(70), dtype=dtype, device=fused)
