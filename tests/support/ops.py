"""Check an op's kernel against its reference in float64."""

import pytest
import torch

import fastenc
from fastenc import transfer
from fastenc.layout import Layout
from fastenc.parameters import BatchNorm, Dense, LayerNorm
from fastenc.testing.contract import OP_TOLERANCE
from tests.support.models import assert_near

# In 16 bits: one unit in the last place, over the whole tensor.
TOLERANCES = {torch.float32: OP_TOLERANCE, torch.float16: 2**-10, torch.bfloat16: 2**-7}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "fp16", "bf16"])
every_layout = pytest.mark.parametrize("packed", [True, False], ids=["ragged", "padded"])


def dense(*shape):
    weight = torch.randn(shape)
    return Dense(weight / weight[0].numel() ** 0.5, torch.randn(shape[0]) / 2)


def batch_norm(width):
    return BatchNorm(
        torch.randn(width), torch.randn(width), torch.randn(width), torch.rand(width) + 0.5, 1e-5
    )


def layer_norm(width):
    return LayerNorm(torch.rand(width) + 0.5, torch.randn(width), 1e-12)


def items(lengths, width, packed):
    """A layout, and random rows for it with NaN in the padding."""
    lengths = torch.tensor(lengths)
    layout = Layout.tightest(lengths, 0) if packed else Layout.padded(lengths, int(lengths.max()) + 3)
    return torch.where(layout.inside[:, None], torch.randn(layout.rows, width), torch.nan), layout


def converted(value, dtype, device):
    """An op's argument in another dtype and place. Views stay views."""
    if isinstance(value, torch.Tensor):
        if value._base is None or not value.is_floating_point():
            return value.to(device, dtype if value.is_floating_point() else None, copy=True)
        base = converted(value._base, dtype, device)
        return base.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, tuple):
        parts = [converted(part, dtype, device) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return transfer.upload(value, device)


def check(op, *args, dtype, device, rows=None):
    """`op(*args)` at `dtype` on the current backend equals the reference's in float64, on the given rows."""
    cpu = torch.device("cpu")
    args = converted(args, dtype, cpu)
    with fastenc.options(backend="reference"):
        expected = op(*converted(args, torch.float64, cpu))
    actual = op(*converted(args, dtype, device))
    for got, want in zip(*(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True):
        assert got.dtype == dtype
        assert_near(*((got, want) if rows is None else (got.cpu()[rows], want[rows])), TOLERANCES[dtype])
