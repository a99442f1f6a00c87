"""Dropout whose mask is a hash of (seed, row, column), so that every backend drops the same elements.

Each row and each column gets a well-mixed 32-bit key. An element survives if the high bits of
(row key xor column key) · ODD reach the rate: three integer operations, in any order of traversal.
"""

import torch
from torch import Tensor

from fastenc.parameters import Dropout
from fastenc.symbolic import symbolic

# Odd, and below 2³¹ so that products fit 64 bits.
ODD, FIRST, SECOND = 0x61C88647, 0x21F0AAAD, 0x735A2D97
_LOW = 0xFFFFFFFF


def _keys(index: Tensor, seed: Tensor) -> Tensor:
    key = (index * ODD + (seed & _LOW)) & _LOW
    key = (key ^ (key >> 16)) * FIRST & _LOW
    key = (key ^ (key >> 15)) * SECOND & _LOW
    return key ^ (key >> 15)


def dropped(dropout: Dropout, rows: Tensor, columns: int) -> Tensor:
    """(*rows.shape, columns): which elements of the rows with these numbers are dropped."""
    # Generated C++ may assume that int32 never overflows.
    dtype = torch.int64 if symbolic() else torch.int32
    across = _keys(torch.arange(columns, device=rows.device), dropout.seed >> 32).to(dtype)
    mixed = (_keys(rows, dropout.seed).to(dtype)[..., None] ^ across).mul_(ODD).to(torch.int32)
    return mixed <= (dropout.cutoff << 8) - 2**31 - 1


def dropout(x: Tensor, drop: Dropout | None, rows: Tensor | None = None) -> Tensor:
    """Rows are numbered from 0, unless their numbers are given."""
    if drop is None:
        return x
    rows = torch.arange(x.shape[0], device=x.device) if rows is None else rows
    return (x * drop.gain).masked_fill_(dropped(drop, rows, x.shape[-1]), 0)


def rectified(x: Tensor, drop: Dropout) -> Tensor:
    """`dropout(relu(x))` without the gain, perhaps in place. The ReLU's backward covers the mask, so none is saved."""
    mask = dropped(drop, torch.arange(x.shape[0], device=x.device), x.shape[1])
    if symbolic():
        return x.masked_fill(mask, 0).relu()
    x.detach().masked_fill_(mask, 0)
    return x.relu_()
