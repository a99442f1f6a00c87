"""out = (log(mel(|FFT(window · preemphasis(frame − its mean))|²)) − mean) / (2 · std)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastenc import kaldi
from fastenc.constants import constant
from fastenc.layout import Layout
from fastenc.mel import energies
from fastenc.precision import wide
from fastenc.reference import host


def _log_mel(frames: Tensor) -> Tensor:
    frames = frames - frames.mean(1, keepdim=True)
    frames = frames - kaldi.PREEMPHASIS * torch.cat((frames[:, :1], frames[:, :-1]), 1)
    spectrum = torch.fft.rfft(frames * constant(kaldi.window, frames.device, frames.dtype), kaldi.FFT)
    return energies(spectrum[:, : kaldi.BINS], constant(kaldi.filters, frames.device), kaldi.FLOOR).log()


def kaldi_fbank(waveforms: Tensor, samples: Tensor, frames: Layout, mean: float, std: float) -> Tensor:
    needed = kaldi.samples_for(frames.longest)
    x = F.pad(waveforms.to(wide(waveforms.dtype)), (0, needed - waveforms.shape[1]))
    x = torch.where(torch.arange(needed, device=x.device) < samples[:, None], x, 0)
    windows, size = x.unfold(1, kaldi.WINDOW, kaldi.HOP), host.slab(x, frames.rows, 8 * kaldi.FFT)
    slabs = zip(frames.item.split(size), frames.position.split(size), strict=True)
    return (host.join([_log_mel(windows[item, position]) for item, position in slabs]) - mean) / (2 * std)
