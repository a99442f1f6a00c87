"""Whole encoders, through their public classes."""

import pytest
import torch

import fastenc
from bench.harness import DEVICE, GPU, check_agreement
from bench.workloads import Transformer, ecapa_flops, noise, transformer_flops, twins


@pytest.mark.parametrize(
    ("width", "clips", "seconds"), [(1024, 1, 3), (1024, 64 if GPU else 8, 3), (512, 512 if GPU else 4, 1.5)]
)
def test_ecapa(race, width, clips, seconds):
    ours, theirs = twins(fastenc.ECAPA_TDNN, 80, channels=[width] * 4 + [3 * width])
    x = noise(clips, int(100 * seconds) + 1, 80)
    race(lambda: ours(x), lambda: theirs(x), flops=ecapa_flops(clips * x.shape[1], width))


@pytest.mark.parametrize(
    ("width", "clips", "seconds"), [(256, 1, 10), (256, 32 if GPU else 4, 10), (512, 32 if GPU else 1, 5)]
)
def test_transformer(race, width, clips, seconds):
    ours, theirs = twins(Transformer, 80, width, width // 64, num_blocks=12)
    x, lengths = noise(clips, 100 * seconds + 1, 80), torch.full((clips,), 100 * seconds + 1, device=DEVICE)
    frames = 25 * seconds - 1
    flops = clips * transformer_flops(frames, -(-(frames - 24) // 16), width)
    race(lambda: ours(x, lengths), lambda: theirs(x, lengths), flops=flops)


@pytest.mark.parametrize("kind", [fastenc.ECAPA_TDNN, Transformer], ids=["ecapa", "transformer"])
def test_ragged(race, precision, kind):
    """Clips of 1 to 20 s. Upstream computes on the padding; `unpadded` is fastenc on as many frames, cut evenly."""
    ecapa = kind is fastenc.ECAPA_TDNN
    ours, theirs = twins(kind, 80, **{"channels": [1024] * 4 + [3072]} if ecapa else {"num_blocks": 12})
    counts = torch.linspace(100, 2000, 32 if GPU else 3, device=DEVICE).long()
    x, even = noise(len(counts), 2000, 80), noise(len(counts), int(counts.float().mean()), 80)
    lengths, full = (
        counts / 2000 if ecapa else counts,
        None if ecapa else torch.full_like(counts, even.shape[1]),
    )
    # Only the longest clip has no padding for upstream to read.
    check_agreement(
        *((model(x, lengths) if ecapa else model(x, lengths)[0])[-1] for model in (ours, theirs)), precision
    )
    race(
        lambda: ours(x, lengths),
        lambda: theirs(x, lengths),
        peers={"unpadded": lambda: ours(even, full)},
        compare=False,
    )


@pytest.mark.parametrize(
    ("sizes", "clips", "samples"),
    [((256, 20, 10), 64 if GPU else 8, 64000), ((512, 16, 8), 8, 32000), ((64, 2, 1), 1, 16000)],
    ids=str,
)
def test_conv_encoder(race, sizes, clips, samples):
    ours, theirs = twins(fastenc.ConvEncoder, *sizes)
    x, lengths = noise(clips, samples), torch.full((clips,), samples)
    race(lambda: ours(x, lengths), lambda: theirs(x, lengths), traffic=ours(x, lengths)[0].nbytes + x.nbytes)
