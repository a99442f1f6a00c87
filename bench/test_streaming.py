"""Framing, one stream's latency, and a pool's throughput. A hop is 64 feature frames: 640 ms of audio."""

import numpy as np
import pytest
import torch

import fastenc
from bench.harness import DEVICE, GPU, check_agreement
from bench.workloads import Transformer, noise, transformer_flops, twins
from fastenc.ops.framing import FrameStore
from fastenc.precision import compute_dtype


@pytest.mark.parametrize(
    ("size", "hop", "width", "rows"),
    [
        pytest.param(32, 10, 1, 160, id="samples"),
        pytest.param(7, 4, 80, 4, id="windows"),
        pytest.param(41, 16, 256, 16, id="blocks"),
    ],
)
def test_framing_1024_streams(race, size, hop, width, rows):
    """The peers keep their streams in lockstep, which the store does not need."""
    x = noise(1024, rows, width)
    x = x.to(compute_dtype(x))
    store = FrameStore(1024, size, hop, width, dtype=x.dtype, device=DEVICE)
    slots, lengths, held = np.arange(1024), np.full(1024, rows), size - hop
    store.push(slots, x.new_zeros(1024 * held, width), np.full(1024, held))
    each, together = list(x.new_zeros(1024, held, width)), [x.new_zeros(1024, held, width)]

    def loop():
        frames = []
        for stream, chunk in enumerate(x):
            joined = torch.cat((each[stream], chunk))
            frames.append(joined.unfold(0, size, hop).mT)
            each[stream] = joined[rows:]
        return torch.cat(frames)

    def vectorised():
        joined = torch.cat((together[0], x), 1)
        together[0] = joined[:, rows:]
        return joined.unfold(1, size, hop).mT.reshape(-1, size, width).contiguous()

    race(
        lambda: store.push(slots, x.flatten(0, 1), lengths).frames,
        loop,
        peers={"vectorised": vectorised},
        compiles=False,
    )


def one_stream(model, warm_up, hop):
    """A call that feeds the stream its next hop."""
    state = [None]

    def feed(chunk=hop):
        frames, _, state[0] = model(
            chunk, torch.tensor([chunk.shape[1]]), state[0], is_final=False, infer_mode=True
        )
        return frames[0]

    feed(warm_up)
    return feed


def test_one_stream(race):
    ours, theirs = twins(Transformer, 80, num_blocks=12)
    inputs = noise(1, 172, 80), noise(1, 64, 80)
    # Upstream slows down after 200 s, which 200 hops stay short of.
    race(
        one_stream(ours, *inputs),
        one_stream(theirs, *inputs),
        flops=transformer_flops(16, 1),
        compiles=False,
        rounds=200,
    )


@pytest.mark.parametrize("streams", [1, 32, 1024])
def test_pool(race, precision, streams):
    """Host time included, from features on the device. Upstream steps its streams one by one."""
    ours, theirs = twins(Transformer, 80, num_blocks=12)
    if streams > 32 and precision == "bf16" and not (GPU or torch.cpu._is_avx512_bf16_supported()):
        pytest.skip("upstream's emulated bf16 would take minutes a round")
    warm_up, hop = noise(streams, 172, 80), noise(streams, 64, 80)
    pool = fastenc.StreamPool(ours.to(compute_dtype(hop)), capacity=streams)
    handles = [pool.open() for _ in range(streams)]

    def step(features=hop):
        pool.push_many(handles, features)
        return pool.step()[handles[0]]

    step(warm_up)
    feeds = [one_stream(theirs, *inputs) for inputs in zip(warm_up[:, None], hop[:, None], strict=True)]
    check_agreement(step(), feeds[0](), precision)
    flops = streams * transformer_flops(16, 1)
    race(
        step,
        lambda: [feed() for feed in feeds],
        flops=flops,
        compiles=False,
        rounds={1: 200, 1024: None if GPU else 2}.get(streams),
    )
