"""All four encoders behind one interface, small enough to train in the interpreter."""

import pytest
import torch

from fastenc import BeatsEncoder, ConvEncoder
from tests.support import beats
from tests.support.models import Ecapa, Transformer, batch, pair

KINDS = Ecapa, Transformer, BeatsEncoder, ConvEncoder
every_encoder = pytest.mark.parametrize("kind", KINDS)
_SHALLOW = {
    Ecapa: {"channels": [24, 24, 40], "kernel_sizes": [5, 3, 1], "dilations": [1, 2, 1]},
    Transformer: {"num_blocks": 2},
    BeatsEncoder: {"encoder_layers": 1},
}
_RATES = {
    Ecapa: ["dropout"],
    Transformer: ["dropout_rate", "positional_dropout_rate", "attention_dropout_rate"],
    BeatsEncoder: ["dropout", "attention_dropout", "activation_dropout", "dropout_input"],
}


def trainees(kind, device="cpu", dropout=0.0):
    """Ours on `device` and upstream's on the CPU, in training mode."""
    changes = _SHALLOW.get(kind, {}) | dict.fromkeys(_RATES.get(kind, ()), dropout)
    models = beats.pair(device, changes) if kind is BeatsEncoder else pair(kind, device, **changes)
    return [model.train() for model in models]


def inputs(kind, counts, device="cpu"):
    """A padded batch and its lengths, for clips of about `counts` frames."""
    lengths = torch.tensor(counts)
    if kind is BeatsEncoder:
        x, lengths = beats.clips(*(100 * lengths + 400).tolist())
    elif kind is ConvEncoder:
        x, lengths = batch(counts, 10).flatten(1), 10 * lengths
    else:
        x, lengths = batch(counts), lengths / max(counts) if kind is Ecapa else lengths
    return x.to(device), lengths
