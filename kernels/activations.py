"""Activation functions of fp32 tiles."""

import triton
import triton.language as tl

from fastenc.kernels import common


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(-x * common.LOG2_E))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_accurate":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(NAME == "tanh")
        # Near zero the sigmoid's form cancels, and the series does not.
        series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
        x = tl.where(tl.abs(x) < 0.1, series, 2 * sigmoid(2 * x) - 1)
    return x
