"""The log-mel front end of SpeechBrain's published ECAPA models."""

import math

import torch
from torch import Tensor

from fastenc.mel import energies, triangles

SAMPLE_RATE, WINDOW, HOP = 16000, 400, 160
_FLOOR, _RANGE_DB = 1e-10, 80.0


def _filters(mels: int) -> Tensor:
    """(bins, mels) triangles. Both sides are as wide as the step up to the centre, as in SpeechBrain."""
    top = 2595 * math.log10(1 + SAMPLE_RATE / 2 / 700)
    edges = 700 * (10 ** (torch.linspace(0, top, mels + 2) / 2595) - 1)
    bins = torch.linspace(0, SAMPLE_RATE / 2, WINDOW // 2 + 1)
    return triangles(bins, edges[:-2], edges[1:-1], 2 * edges[1:-1] - edges[:-2])


def log_mel(waveform: Tensor, mels: int = 80) -> Tensor:
    """One clip's (samples,) at 16 kHz to (frames, mels) in decibels, with the clip's mean removed."""
    window = torch.hamming_window(WINDOW, device=waveform.device)
    spectrum = torch.stft(
        waveform.float(), WINDOW, HOP, window=window, pad_mode="constant", return_complex=True
    )
    decibels = 10 * energies(spectrum.T, _filters(mels), _FLOOR).log10()
    decibels = decibels.maximum(decibels.max() - _RANGE_DB)
    return decibels - decibels.mean(0)
