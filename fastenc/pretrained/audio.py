"""Reading audio files."""

from pathlib import Path

import soundfile
import soxr
import torch
from torch import Tensor

from fastenc.errors import InputError


def read_audio(path: Path | str, sample_rate: int, seconds: float) -> Tensor:
    """Up to the first `seconds` of a file, as mono fp32 at `sample_rate`."""
    try:
        with open(path, "rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            rate = file.samplerate
            samples = file.read(round(seconds * rate), dtype="float32", always_2d=True).mean(1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        cause = error.error_string if Path(path).stat().st_size else "the file is empty"
        raise InputError(f"{path}: not readable as audio: {cause}") from error
    if not len(samples):
        raise InputError(f"{path}: holds no samples")
    waveform = torch.from_numpy(soxr.resample(samples, rate, sample_rate) if rate != sample_rate else samples)
    if not waveform.isfinite().all():
        raise InputError(f"{path}: holds samples that are NaN or infinite")
    return waveform
