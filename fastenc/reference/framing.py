"""Stream framing in plain PyTorch: frame f of a stream is its rows [f × hop, f × hop + size).

A stream's state is `held`, the number of rows received from the start of its next frame on, and those rows.
`held` is negative while rows between two frames are being skipped.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


def advance(
    held: Integers, lengths: Integers, final: Flags | None, size: int, hop: int
) -> tuple[Integers, Integers, Integers]:
    """For each stream: its frames (the padded one included), real rows in the padded one, and new `held`."""
    final = np.zeros(len(held), bool) if final is None else final
    complete = np.maximum((held + lengths - size) // hop + 1, 0)
    left = held + lengths - complete * hop
    tails = np.where(final, np.maximum(left, 0), 0)
    return complete + (tails > 0), tails, np.where(final, 0, left)


def gather(
    carry: Tensor, held: Integers, rows: Tensor, lengths: Integers, counts: Integers, hop: int
) -> tuple[Tensor, Tensor]:
    """Cut `counts` frames from each stream, and return them with the new carry-over.

    `carry` is (streams, size, width), and `rows` is the streams' chunks end to end: (sum of lengths, width).
    """
    streams, size, width = carry.shape
    pool = torch.cat([carry.flatten(0, 1), rows, carry.new_zeros(1, width)])
    chunk_starts = streams * size + lengths.cumsum() - lengths

    def windows(stream: Integers, frame: Integers) -> Tensor:
        stream = stream[:, None]
        position = frame[:, None] * hop + np.arange(size)
        in_chunk = position - held[stream]
        index = np.where(in_chunk < 0, stream * size + position, chunk_starts[stream] + in_chunk)
        index[in_chunk >= lengths[stream]] = len(pool) - 1
        return pool.index_select(0, torch.from_numpy(index.ravel()).to(pool.device)).view(-1, size, width)

    owners = np.repeat(np.arange(streams), counts)
    numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    return windows(owners, numbers), windows(np.arange(streams), counts)
