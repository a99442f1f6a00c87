"""Per-thread choices of backend and padding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from fastenc.errors import InputError

Backend = Literal["auto", "triton", "reference"]
Padding = Literal["ignore", "upstream"]


class _Settings(threading.local):
    def __init__(self) -> None:
        self.backend: Backend = "auto"
        self.padding: Padding = "ignore"


current = _Settings()


@contextmanager
def options(*, backend: Backend | None = None, padding: Padding | None = None) -> Iterator[None]:
    """Change how this thread's calls run, until the block ends.

    Args:
        backend: "auto" takes a kernel where one covers the call, "triton" raises where none does,
            and "reference" stays in plain PyTorch.
        padding: "ignore" gives each item of an eval batch the result it would have alone;
            "upstream" reads the padding as the original modules do.
    """
    for name, value, choices in (("backend", backend, Backend), ("padding", padding, Padding)):
        if value is not None and value not in get_args(choices):
            raise InputError(f"{name} is {value!r}; expected one of {get_args(choices)}")
    before = current.backend, current.padding
    current.backend, current.padding = backend or before[0], padding or before[1]
    try:
        yield
    finally:
        current.backend, current.padding = before
