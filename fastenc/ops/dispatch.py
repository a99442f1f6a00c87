"""The choice between an op's kernel and its reference."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastenc import settings, tracing
from fastenc.errors import BackendError
from fastenc.kernels import runtime
from fastenc.precision import autocasting

Result = TypeVar("Result")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@cache
def kernels(name: str) -> ModuleType:
    """An op's kernel file. Triton is imported only once a call is about to use it."""
    return import_module(f"fastenc.kernels.{name}")


def _needs_gradient(args: tuple[Any, ...]) -> bool:
    return any(
        arg.requires_grad if isinstance(arg, Tensor) else isinstance(arg, tuple) and _needs_gradient(arg)
        for arg in args
    )


def _obstacle(
    name: str, args: tuple[Any, ...], limits: Callable[[ModuleType], str | None] | None
) -> str | None:
    x = args[0]
    if isinstance(target := runtime.probe(x.device), str):
        return target
    if x.dtype not in _DTYPES:
        return f"there is no kernel for {x.dtype}"
    if torch.is_grad_enabled() and _needs_gradient(args):
        return "gradients are needed; run inference under torch.no_grad()"
    if torch.compiler.is_compiling():
        return "the call is being traced"
    return None if limits is None else limits(kernels(name))


def run(
    reference: Callable[..., Result], *args: Any, limits: Callable[[ModuleType], str | None] | None = None
) -> Result:
    """Call `reference`, or the launcher of the same name and signature in `fastenc.kernels`.

    `limits` is given the kernel's file, and says why the kernel does not cover this call, if so.
    """
    name, backend = reference.__name__, settings.current.backend
    reason = 'backend="reference"' if backend == "reference" else _obstacle(name, args, limits)
    if reason is None:
        tracing.record(name, "triton", "covered")
        return getattr(kernels(name), name)(*args)
    if backend == "triton":
        raise BackendError(f'{name} cannot run with backend="triton": {reason}')
    tracing.record(name, "reference", reason)
    # The op has settled every dtype already.
    with torch.autocast(args[0].device.type, enabled=False) if autocasting(args[0]) else nullcontext():
        return reference(*args)


def over(what: str, value: int, limit: int) -> str | None:
    return f"{what} is {value}, and the kernel covers up to {limit}" if value > limit else None


def with_dropout(*rates: float) -> str | None:
    return "dropout is on" if any(rates) else None
