"""One row of `fastenc verify`: an encoder's errors and time."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastenc
from fastenc.cli.subjects import Subject
from fastenc.testing.contract import MODEL_TOLERANCE, relative_error
from fastenc.testing.originals import original

_ROUNDS, _SECONDS = 5, 3.0


class Mode(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    interpreted: bool = False  # On the narrow model.

    @property
    def fused(self) -> bool:
        return self.interpreted or self.device.type == "cuda"


class Result(NamedTuple):
    path: str
    error: float  # The worst clip's, against float64.
    limit: float
    upstream_error: float | None
    seconds: float | None
    baseline_seconds: float | None

    @property
    def ok(self) -> bool:
        # In 16 bits the two may lie on opposite sides of the truth, and upstream's own error is half the limit.
        slack = 1 if self.limit == MODEL_TOLERANCE else 1.5
        return self.error <= self.limit and (self.upstream_error or 0) <= slack * self.limit


def worst(actual: list[Tensor], expected: list[Tensor]) -> float:
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))


def medians(calls: list[Callable[[], object]], device: torch.device) -> list[float]:
    """Interleaved, so that a drifting machine favours no one."""
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < _ROUNDS and sum(map(sum, times)) < _SECONDS:
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def _upstream_twin(subject: Subject, sizes: dict[str, object], ours: nn.Module) -> nn.Module | None:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            theirs = original(subject.kind)(**sizes)
    except ImportError:
        return None
    theirs.load_state_dict(theirs.state_dict() | ours.state_dict())  # ESPnet's BEATs has two constants more.
    return theirs.eval()


def check(subject: Subject, mode: Mode, waveforms: list[Tensor]) -> Result:
    """The clips go through as one batch, and each must equal its result alone."""
    sizes, device = subject.narrow if mode.interpreted else subject.full, mode.device
    ours = subject.seeded(lambda: subject.kind(**sizes))
    theirs = _upstream_twin(subject, sizes, ours)
    ours, theirs = ours.to(device), theirs and theirs.to(device)
    clips = [subject.features(waveform).to(device) for waveform in waveforms]

    def alone(model: nn.Module, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        with fastenc.options(backend="reference"):
            return [subject.offline(model, [clip.to(dtype)])[0] for clip in clips]

    exact = alone(copy.deepcopy(ours).double(), torch.float64)
    with torch.autocast(device.type, mode.dtype, enabled=mode.dtype != torch.float32):
        expected = None if theirs is None else alone(theirs)
        strict = mode.dtype == torch.float32
        limit = MODEL_TOLERANCE if strict else 2 * worst(expected or alone(ours), exact)
        actual: list[Tensor] = []
        if mode.interpreted:
            from fastenc.testing.interpreter import interpreting  # Needs Triton.
        with (
            interpreting() if mode.interpreted else nullcontext(),
            fastenc.options(backend="triton" if mode.fused else "auto"),
        ):
            steps = fastenc.explain(lambda: actual.extend(subject.call(ours, clips)))
        times: list[float | None] = [None, None]
        if not mode.interpreted:
            calls = [lambda: subject.call(ours, clips)]
            if theirs is not None:
                calls.append(lambda: subject.baseline(theirs, clips))
            elif mode.fused:
                twin = subject.seeded(lambda: subject.kind(**sizes)).to(device)
                calls.append(fastenc.options(backend="reference")(lambda: subject.baseline(twin, clips)))
            if device.type == "cuda":
                calls[-1]()  # cuDNN chooses its algorithms at a first call.
            times[: len(calls)] = medians([*calls], device)
    path = " + ".join(sorted({step.path for step in steps})) + " (interpreted)" * mode.interpreted
    return Result(
        path, worst(actual, exact), limit, None if expected is None else worst(actual, expected), *times
    )
