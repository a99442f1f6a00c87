"""Files that were cut short, and whole ones whose headers do not give their length."""

import math

import pytest
import soundfile
import torch

from fastenc import InputError
from fastenc.pretrained import audio
from tests.pretrained.published import sounds


def saved(path, **keywords):
    soundfile.write(path, sounds(48000)[0].numpy(), 16000, **keywords)
    return bytearray(path.read_bytes())


def read(path):
    return audio.read_audio(path, 16000, 600)


@pytest.mark.parametrize("kind", ["wav", "aiff", "au", "w64", "rf64", "flac", "ogg", "opus", "mp3"])
def test_half_a_file_is_refused(tmp_path, kind):
    data = saved(
        path := tmp_path / f"a.{kind}", **{"format": "OGG", "subtype": "OPUS"} if kind == "opus" else {}
    )
    data[:0] = (b"ID3\3\0\0\0\0\1\0" + bytes(128)) * (kind == "mp3")
    path.write_bytes(data + b"TAG" + bytes(125))
    assert len(read(path)) >= 48000
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match="not readable" if kind == "flac" else "is cut short"):
        read(path)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000, 0])
def test_a_streamed_wav_is_whole(tmp_path, size):
    data = saved(path := tmp_path / "a.wav")
    expected = read(path)
    data[4:8], data[40:44] = (size or 8).to_bytes(4, "little"), size.to_bytes(4, "little")
    path.write_bytes(data)
    assert torch.equal(read(path), expected)


def test_an_mp3s_estimated_length_is_not_held_against_it(tmp_path):
    data = saved(path := tmp_path / "a.mp3", bitrate_mode="CONSTANT", compression_level=0.5)
    path.write_bytes(data.replace(b"Info", bytes(4)) + b"APETAGEX" + bytes(900))
    assert 48000 <= len(read(path)) < 0.99 * soundfile.info(path).frames


def test_a_flac_with_no_length_is_decoded_up_to_the_limit(tmp_path):
    data = saved(path := tmp_path / "a.flac")
    expected = read(path)
    data[22:26] = bytes(4)
    path.write_bytes(data)
    assert torch.equal(read(path), expected)
    assert [audio.duration(path, limit) for limit in (math.inf, 3, 2.9)] == [3, 3, math.inf]
