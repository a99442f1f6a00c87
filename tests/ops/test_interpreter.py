"""The interpreter's checks catch the mistakes that they are there for."""

import pytest
import torch
import triton
import triton.language as tl

from fastenc.kernels.runtime import launch
from fastenc.testing.interpreter import interpreting


@triton.jit
def _increment(x, out, source_offset, COUNT: tl.constexpr):
    at = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(out + at, tl.load(x + at + source_offset) + 1)


@pytest.fixture(autouse=True)
def _interpreting():
    with interpreting():
        yield


def test_a_read_past_the_end_raises():
    with pytest.raises(IndexError):
        launch(_increment, (1,), torch.zeros(8), torch.zeros(8), 1, COUNT=8)


def test_a_write_between_the_rows_of_a_view_raises():
    with pytest.raises(IndexError):
        launch(_increment, (1,), torch.zeros(8), torch.zeros(4, 8)[:, :4], 0, COUNT=8)


def test_what_no_program_wrote_is_nan():
    out = torch.empty(8)
    launch(_increment, (1,), torch.zeros(8), out, 0, COUNT=4)
    assert out.isnan().tolist() == [False] * 4 + [True] * 4


def test_programs_do_not_run_in_order():
    counts = torch.zeros(17)
    launch(_increment, (16,), counts, counts[1:], 0, COUNT=1)
    assert counts[-1] < 16


def test_bf16_rounds_to_nearest():
    x = torch.randn(64)
    out = torch.empty(64, dtype=torch.bfloat16)
    launch(_increment, (1,), x, out, 0, COUNT=64)
    assert torch.equal(out, (x + 1).bfloat16())
