"""Narrow BEATs models beside ESPnet's, and audio for them."""

import torch
from torch.nn.utils.rnn import pad_sequence

from fastenc import BeatsEncoder
from fastenc.testing.beats import NARROW, seeded_beats
from fastenc.testing.originals import original


def narrow(device="cpu", config=None, kind=BeatsEncoder, **arguments):
    return seeded_beats(lambda: kind(1, beats_config=NARROW | (config or {}), **arguments)).to(device)


def pair(device="cpu", config=None, **arguments):
    """Our model on `device`, and ESPnet's on the CPU, with the same weights."""
    ours, theirs = (
        narrow("cpu", config, kind, **arguments) for kind in (BeatsEncoder, original(BeatsEncoder))
    )
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs


def clips(*lengths, fill=None):
    """Chirps over noise with a DC offset, and their lengths. The padding is `fill` if that is given."""
    lengths, t = torch.tensor(lengths), torch.arange(max(lengths)) / 16000
    x = 0.2 * torch.sin(4000 * t * t * (1 + torch.rand(len(lengths), 1)))
    x = x + 0.05 * torch.randn_like(x) * (1.1 + torch.sin(20 * t)) + 0.01
    return x if fill is None else torch.where(torch.arange(len(t)) < lengths[:, None], x, fill), lengths


def each_alone(model, x, lengths, **keywords):
    outputs = [model(item[None, :n], n[None], **keywords)[0][0] for item, n in zip(x, lengths, strict=True)]
    return pad_sequence(outputs, batch_first=True), torch.tensor([len(output) for output in outputs])
