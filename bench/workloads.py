"""The real models beside their originals, and the work that each job needs."""

import torch

import fastenc
from bench.harness import DEVICE
from fastenc.testing.originals import original
from fastenc.testing.seeding import seeded

Transformer = fastenc.ContextualBlockTransformerEncoder


def twins(kind, *args, **keywords):
    theirs, ours = (seeded(lambda build=build: build(*args, **keywords)) for build in (original(kind), kind))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(DEVICE), theirs.to(DEVICE)


def noise(*shape):
    return torch.randn(shape, device=DEVICE)


def ecapa_flops(frames, width):
    """With the pooling's global context counted once a clip, which is too little to matter."""
    blocks = 3 * (2 * width**2 + 7 * 3 * (width // 8) ** 2)
    return 2 * frames * (5 * 80 * width + blocks + (3 * width) ** 2 + 2 * 128 * 3 * width)


def transformer_flops(frames, blocks, width=256, hidden=2048, layers=12):
    """For 40-frame blocks. Row 0 is never computed, and the last layer finishes only the frames that it emits."""
    subsampling = frames * (2 * 39 * 9 * width + 19 * 9 * width**2 + 19 * width**2)
    attention = layers * blocks * 41 * (3 * width**2 + 2 * 41 * width)
    return 2 * (
        subsampling + attention + ((layers - 1) * blocks * 41 + frames) * (width**2 + 2 * width * hidden)
    )
