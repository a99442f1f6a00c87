"""Choices of backend and padding: per thread, over defaults that the environment gives a whole process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

from fastenc.errors import InputError

Backend = Literal["auto", "triton", "reference"]
Padding = Literal["ignore", "upstream"]
CHOICES = {"backend": get_args(Backend), "padding": get_args(Padding)}  # The first of each is the default.
VARIABLES = {"backend": "FASTENC_BACKEND", "padding": "FASTENC_PADDING"}


def _checked(setting: str, value: object, source: str) -> Any:
    if value not in CHOICES[setting]:
        raise InputError(f"{source} is {value!r}; expected one of {CHOICES[setting]}")
    return value


_DEFAULTS = {
    setting: _checked(setting, os.environ.get(variable) or CHOICES[setting][0], variable)
    for setting, variable in VARIABLES.items()
}


class _Settings(threading.local):
    def __init__(self) -> None:
        self.backend: Backend = _DEFAULTS["backend"]
        self.padding: Padding = _DEFAULTS["padding"]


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
    for name, value in ("backend", backend), ("padding", padding):
        if value is not None:
            _checked(name, value, name)
    before = current.backend, current.padding
    current.backend, current.padding = backend or before[0], padding or before[1]
    try:
        yield
    finally:
        current.backend, current.padding = before
