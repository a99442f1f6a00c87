"""dx = dropout(grad) · scale."""

from typing import Any

from torch import Tensor

from fastenc.kernels.dropout import dropout
from fastenc.parameters import Dropout


def backward(grad: Tensor, wanted: Any, scale: float, drop: Dropout | None) -> dict[str, Any]:
    return {"x": grad * scale if drop is None else dropout(grad, drop._replace(gain=drop.gain * scale))}
