"""Swap streams' contexts with a layer's input: x[spare rows] = contexts[slots]; contexts[slots] = x[newest]."""

from torch import Tensor


def carry(x: Tensor, contexts: Tensor, slots: Tensor, newest: Tensor) -> Tensor:
    # Slot -1 is the last row of `contexts`, which no stream owns.
    x[len(x) - len(slots) :] = contexts[slots]
    contexts[slots] = x[newest]
    return x
