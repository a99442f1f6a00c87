"""`fastenc.load(...).encode` on a list of waveforms, front end included, beside the host on the padded batch."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fastenc
from bench.harness import DEVICE, scale, sized
from bench.rows import row
from bench.workloads import BEATS, Ecapa, Job, noise, shared_twins
from fastenc import kaldi
from tests.pretrained.published import speechbrain_folder

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_ECAPA_512 = {
    "n_mels: 24": "n_mels: 80",
    "width: 16": "width: 512",
    "16, 16, 16,": "512, 512, 512,",
    "attention_channels: 8": "attention_channels: 128",
    "se_channels: 8": "se_channels: 128",
    "res2net_scale: 2": "res2net_scale: 8",
}


def _ragged(encoder, clips, seconds):
    job = Job(encoder, clips, seconds, ragged=True)
    return pytest.mark.parametrize("job", [pytest.param(job, id=job.id, marks=row(f"`load`: {job}"))])


def run(race, job, encoder, host, lengths):
    """`host(padded, lengths)` is the user's alternative. Only the last clip has no padding for it to read."""
    clips = [0.1 * noise(length) for length in lengths]
    counts = torch.tensor(lengths, device=DEVICE)

    def one_by_one():
        return [host(clip[None], count[None])[0] for clip, count in zip(clips, counts, strict=True)][-1]

    race(
        lambda: encoder.encode(clips)[-1],
        lambda: host(pad_sequence(clips, batch_first=True), counts)[-1],
        peers={"upstream, one by one": one_by_one},
        compare=torch.flatten,
        compiles=False,
        flops=job.flops,
    )


@_ragged(Ecapa(512), *sized((64, 20), (6, 8), (2, 2)))
def test_load_speechbrain(race, precision, job, tmp_path):
    host = speechbrain_folder(tmp_path, {} if scale.tiny else _ECAPA_512).to(DEVICE)
    host.device = str(DEVICE)
    encoder = fastenc.load(tmp_path, DEVICE, _DTYPES[precision])
    lengths = [kaldi.HOP * (frames - 1) for frames in job.sizes]
    run(race, job, encoder, lambda x, counts: host.encode_batch(x, counts / x.shape[1]), lengths)


@_ragged(BEATS, *sized((32, 20), (3, 4), (2, 2)))
def test_load_beats(race, precision, job, tmp_path):
    theirs, path = shared_twins(BEATS)[1], tmp_path / "beats.pt"
    torch.save({"cfg": BEATS.keywords()["beats_config"], "model": theirs.state_dict()}, path)
    encoder = fastenc.load(path, DEVICE, _DTYPES[precision])
    path.unlink()  # pytest keeps its folders.
    run(race, job, encoder, lambda x, counts: theirs(x, counts)[0], job.sizes)
