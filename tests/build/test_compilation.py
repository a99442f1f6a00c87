"""Every launch of the configurations that people run compiles for real GPUs, and suits them."""

import torch

from tests.support.compiler import checked_build, every_build
from tests.support.models import Ecapa, Transformer


@every_build
def test_ecapa(arch, precision):
    with checked_build(arch, precision) as dtype:
        for width, mels, embedding in (1024, 80, 192), (1024, 60, 256), (512, 80, 192):
            model = Ecapa(mels, lin_neurons=embedding, channels=[width] * 4 + [3 * width]).eval().to(dtype)
            model(torch.empty(1, 301, mels, dtype=dtype))
            model(torch.empty(64, 301, mels, dtype=dtype), torch.linspace(0.5, 1, 64))


@every_build
def test_transformer(arch, precision):
    with checked_build(arch, precision) as dtype:
        for width, heads in (256, 4), (512, 8), (256, 8):
            model = Transformer(80, width, heads, num_blocks=2).eval().to(dtype)
            for geometry in (40, 16, 16), (40, 16, 8), (16, 8, 4), (40, 4, 4):
                model.block_size, model.hop_size, model.look_ahead = geometry
                for lengths in [1001] * 31 + [90], [1001], [100]:
                    model(torch.empty(len(lengths), max(lengths), 80, dtype=dtype), torch.tensor(lengths))
