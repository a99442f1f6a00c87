"""Small models of the hosts' own classes, and their accelerated twins."""

import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import torch

import fastenc
from fastenc.testing.originals import original
from fastenc.testing.seeding import seeded
from tests.support.beats import clips, narrow
from tests.support.models import SMALL, Ecapa, Transformer, batch

Beats, Conv = fastenc.BeatsEncoder, fastenc.ConvEncoder
KINDS = [Ecapa, Transformer, Beats, Conv]
OLD_ESPNET = version("espnet") == "202511"


def host_class(kind):
    if kind is Beats and OLD_ESPNET:
        return import_module("espnet2.asr.encoder.beats_encoder").BeatsEncoder
    return original(kind)


def theirs(kind, base=None, **changes):
    """The host's model, or one of its subclass `base`. Equal arguments give equal weights."""
    base = base or host_class(kind)
    if kind is Beats:
        return narrow(kind=base, **changes)
    return seeded(lambda: base(**SMALL.get(kind, {}) | changes))


def twins(kind, device="cpu", **changes):
    """An accelerated model on `device`, and the untouched one on the CPU."""
    return fastenc.accelerate(theirs(kind, **changes).to(device), quiet=True), theirs(kind, **changes)


def inputs(kind, padded=False, fill=None):
    """Two items and their lengths, as that encoder takes them."""
    if kind in (Beats, Conv):
        return clips(6000, 3500 if padded else 6000, fill=fill if kind is Beats else None)
    counts = torch.tensor([70, 45 if padded else 70])
    return batch(counts.tolist(), fill=fill), counts / 70 if kind is Ecapa else counts


def run(model, x, lengths):
    y = model(x.to(next(model.parameters()).device), lengths)
    return y[0] if isinstance(y, tuple) else y


def called_modules(function, *args, **keywords):
    """The children that an accelerated call did not turn into ops."""
    steps = fastenc.explain(function, *args, **keywords)
    assert steps, "fastenc took no part in the call"
    return {step.op for step in steps if step.path == "module"}


def python(*arguments, **keywords):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **keywords)
