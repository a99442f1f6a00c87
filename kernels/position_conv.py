"""out[t] = gelu(b + Σ_j W[:, :, j] @ x[t + j − taps // 2]), grouped, with zeros beyond each item's ends.

x, out: (rows, groups · K); W: (groups · K, K, taps), which is `direction` with each tap scaled to its
`magnitude`.

Two small launches normalise the live weight and put it in the order (channel, tap, K). Taps and inputs then
form one axis, so 48 inputs fill a dot's depth. A group's 48 outputs would not fill its width, and each tap
would read the same frames again. So a row of the product stands for PHASES neighbouring frames, and its
columns are (phase, output): phase p reads the same weight p taps later. A program owns one tile of that
product, for one item and group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastenc.kernels import common
from fastenc.kernels.activations import activate
from fastenc.kernels.gemm import choose_tile
from fastenc.kernels.runtime import cdiv, dot_precision, launch, tile_side
from fastenc.layout import Layout

MAX_TAPS = 256
_PARTS = 64  # Partial sums of squares, which keep the first launch parallel and deterministic.
_COLUMNS = 256


@triton.jit
def _tap_squares(
    direction: tl.tensor,
    squares: tl.tensor,
    ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    PARTS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    tap = tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(tl.program_id(0) * BM, ROWS, PARTS * BM):
        row = first + tl.arange(0, BM)
        v = common.load_tile(direction + row * TAPS, row < ROWS, tap, TAPS).to(tl.float32)
        total += v * v
    tl.store(squares + tl.program_id(0) * BN + tap, tl.sum(total, 0))


@triton.jit
def _normalise_taps(
    direction: tl.tensor,
    magnitude: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    K: tl.constexpr,
    TAPS: tl.constexpr,
    PARTS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    channel, tap = tl.program_id(0) * (K * TAPS), tl.arange(0, BN)
    total = tl.sum(tl.load(squares + tl.arange(0, PARTS)[:, None] * BN + tap[None, :]), 0)
    scale = common.load_vector(magnitude, tap, TAPS) * tl.rsqrt(total)
    for first in range(0, K, BM):
        k = first + tl.arange(0, BM)
        v = common.load_tile(direction + channel + k * TAPS, k < K, tap, TAPS).to(tl.float32)
        common.store_tile(weight + channel + tap * K, tap < TAPS, k, K, tl.trans(v * scale[None, :]))


@triton.jit(do_not_specialize=["tiles"])
def _position_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    layout: tl.tuple,
    tiles: int,
    D: tl.constexpr,
    K: tl.constexpr,
    TAPS: tl.constexpr,
    PHASES: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    item, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * (BM * PHASES)
    start, length = common.span(layout, item)
    if first < length:
        group, column = tl.program_id(2) * K, tl.program_id(1) * BN + tl.arange(0, BN)
        t, phase, n = tl.arange(0, BM) * PHASES, column // K, group + column % K
        # Offsets are taken from the tile's first frame, so that 32 bits hold them.
        x += (start + first) * D + group
        y = tl.zeros((BM, BN), tl.float32)
        for step in range(0, (TAPS + PHASES - 1) * K, BK):
            k = step + tl.arange(0, BK)
            source = t[:, None] + (k // K - TAPS // 2)[None, :]
            inside = (source >= -first) & (source < length - first)
            frames = tl.load(x + source * D + (k % K)[None, :], mask=inside, other=0.0)
            tap = (k // K)[None, :] - phase[:, None]
            present = (tap >= 0) & (tap < TAPS) & (phase < PHASES)[:, None]
            w = tl.load(weight + ((n * TAPS - phase) * K)[:, None] + k[None, :], mask=present, other=0.0)
            y = common.dot(frames, tl.trans(w), y, PRECISION)
        y = activate(y + common.load_vector(bias, n, D)[None, :], "gelu")
        frame = t[:, None] + phase[None, :]
        live = (frame < length - first) & (phase < PHASES)[None, :]
        tl.store(out + (start + first) * D + frame * D + n[None, :], y, mask=live)


def _normalised(direction: Tensor, magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    channels, depth, taps = direction.shape
    sizes = {"TAPS": taps, "PARTS": _PARTS, "BN": tile_side(taps)}
    squares = direction.new_empty(_PARTS, sizes["BN"], dtype=torch.float32)
    weight = direction.new_empty(channels, taps, depth, dtype=dtype)
    launch(_tap_squares, (_PARTS,), direction, squares, ROWS=channels * depth, BM=32, **sizes)
    launch(_normalise_taps, (channels,), direction, magnitude, squares, weight, K=depth, BM=16, **sizes)
    return weight


def position_conv(x: Tensor, layout: Layout, direction: Tensor, magnitude: Tensor, bias: Tensor) -> Tensor:
    width, depth, taps = direction.shape
    groups = width // depth
    # Short items would leave most of a tile's rows empty.
    phases = max(1, min(_COLUMNS // depth, taps // 4)) if layout.longest >= 2 * taps else 1
    rows = cdiv(layout.longest, phases)
    tile = choose_tile(x, layout.items * groups, rows, phases * depth, taps * depth, widest=128)
    tiles, out = cdiv(rows, tile.m), torch.empty_like(x)
    launch(
        _position_conv,
        (layout.items * tiles, cdiv(phases * depth, tile.n), groups),
        *(x, _normalised(direction, magnitude, x.dtype), bias, out, layout.spans, tiles),
        D=width,
        K=depth,
        TAPS=taps,
        PHASES=phases,
        PRECISION=dot_precision(x.dtype, convolution=True),
        **tile.options(),
    )
    return out
