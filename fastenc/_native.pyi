from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

has_cuda: bool
EMULATE_DEVICE_CHUNKS: int
EMULATE_HOST_CHUNKS: int

def covers_cuda(device: int) -> bool: ...
def count(
    cursors: NDArray[np.int64],
    size: int,
    hop: int,
    row_bytes: int,
    slots: NDArray[np.int64],
    lengths: NDArray[np.int64],
    final: NDArray[np.bool_] | None,
) -> NDArray[np.int64]: ...
def push(
    carry: Tensor,
    cursors: NDArray[np.int64],
    hop: int,
    slots: NDArray[np.int64],
    chunks: Tensor | Sequence[Tensor],
    lengths: NDArray[np.int64] | None,
    final: NDArray[np.bool_] | None,
    out: Tensor | None,
    route: int = ...,
) -> tuple[Tensor, NDArray[np.int64], NDArray[np.int64]]: ...
