"""Convolutional subsampling: square strided convolutions over (time, frequency), each with ReLU, then a Linear.

x: (rows, F); the first convolution is (C, 1, k, k), later ones (C, C, k, k); the Linear is (D, C · F').

A program owns a tile of one item's output positions (time, frequency) and channels, as an implicit GEMM over
taps and input channels. The first convolution does almost no work but has the largest output, so it is never
stored: the second one's kernel makes each operand tile from the features, with a 16-deep dot.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastenc.kernels import common
from fastenc.kernels.conv1d import channels_last
from fastenc.kernels.gemm import choose_tile
from fastenc.kernels.linear import linear
from fastenc.kernels.runtime import cdiv, dot_precision, launch
from fastenc.layout import Layout
from fastenc.parameters import Dense


@triton.jit
def _first_layer(
    corners: tl.tensor,
    live: tl.tensor,
    first: Dense,
    k: tl.tensor,
    F: tl.constexpr,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Channels `k` of the 3 × 3 convolution whose patches begin at `corners`."""
    p = tl.arange(0, 16)
    patches = tl.load(
        corners[:, None] + (p // 3 * F + p % 3)[None, :], mask=live[:, None] & (p < 9)[None, :], other=0.0
    )
    weight = common.load_tile(first.weight + k * 9, k < C, p, 9).to(patches.dtype)
    y = common.dot(patches, tl.trans(weight), None, PRECISION) + common.load_vector(first.bias, k, C)[None, :]
    return common.relu(y).to(patches.dtype)


@triton.jit(do_not_specialize=["tiles"])
def _conv2d(
    x: tl.tensor,
    first: Dense,
    layer: Dense,
    out: tl.tensor,
    source: tl.tuple,
    target: tl.tuple,
    tiles: int,
    F: tl.constexpr,
    F_OUT: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    item, begin = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BM
    out_start, length = common.span(target, item)
    if begin < length * F_OUT:
        start, _ = common.span(source, item)
        position, n = begin + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
        live = position < length * F_OUT
        t, f = (position // F_OUT * STRIDE).to(tl.int64), position % F_OUT * STRIDE
        chunks: tl.constexpr = (C + BK - 1) // BK
        y = tl.zeros((BM, BN), tl.float32)
        for step in range(SIZE * SIZE * chunks):
            tap = step // chunks
            k = step % chunks * BK + tl.arange(0, BK)
            row, column = t + tap // SIZE, f + tap % SIZE
            if first is None:
                a = common.load_tile(x + ((start + row) * F + column) * C, live, k, C)
            else:
                a = _first_layer(x + (start + 2 * row) * F + 2 * column, live, first, k, F, C, PRECISION)
            w = common.load_tile(layer.weight + (n * (SIZE * SIZE) + tap) * C, n < C, k, C)
            y = common.dot(a, tl.trans(w), y, PRECISION)
        y = common.relu(y + common.load_vector(layer.bias, n, C)[None, :])
        common.store_tile(out + (out_start * F_OUT + position) * C, live, n, C, y)


def subsample(
    x: Tensor,
    layouts: tuple[Layout, ...],
    convolutions: tuple[Dense, ...],
    strides: tuple[int, ...],
    out: Dense,
) -> Tensor:
    first: Dense | None = convolutions[0]
    channels, bins = len(out.bias), x.shape[1]
    seen = (bins - 3) // 2 + 1  # The bins that the next convolution slides over.
    for source, target, layer, stride in zip(
        layouts[:-1], layouts[1:], convolutions[1:], strides[1:], strict=True
    ):
        size = layer.weight.shape[-1]
        seen = (seen - size) // stride + 1
        weight = channels_last(layer.weight, x.dtype)
        y = x.new_empty(target.rows, seen * channels)
        tile = choose_tile(x, target.items, target.longest * seen, channels, channels)
        tiles = cdiv(target.longest * seen, tile.m)
        launch(
            _conv2d,
            (target.items * tiles, cdiv(channels, tile.n)),
            *(x, first, Dense(weight, layer.bias), y, source.spans, target.spans, tiles),
            F=bins,
            F_OUT=seen,
            C=channels,
            SIZE=size,
            STRIDE=stride,
            PRECISION=dot_precision(x.dtype, convolution=True),
            **tile.options(),
        )
        x, first, bins = y, None, seen
    weight = channels_last(out.weight.unflatten(1, (channels, bins)), x.dtype).flatten(1)
    return linear(x, Dense(weight, out.bias), convolution=False, relu=False, residual=None)
