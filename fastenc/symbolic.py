"""Whether a tracer is running the code, in which case sizes are symbols and tensors hold no values."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")


class _Inference(threading.local):
    def __init__(self) -> None:
        self.active = False


_shapes = _Inference()


def symbolic() -> bool:
    """When true, a branch on a length would tie the graph to that length."""
    return torch.compiler.is_compiling() or _shapes.active


@contextmanager
def inferring_shapes() -> Iterator[None]:
    """For code that runs on fake tensors, which PyTorch also does outside `torch.compile`."""
    before, _shapes.active = _shapes.active, True
    try:
        yield
    finally:
        _shapes.active = before


def untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def remembered(compute: Callable[[Any], Value]) -> Value:
    """`functools.cached_property` for frozen dataclasses. A tracer computes it each time, and merges the repeats."""
    name = compute.__name__

    def get(self: Any) -> Value:
        if symbolic():
            return compute(self)
        if name not in self.__dict__:
            self.__dict__[name] = compute(self)
        return self.__dict__[name]

    return property(get, doc=compute.__doc__)  # type: ignore[return-value]
