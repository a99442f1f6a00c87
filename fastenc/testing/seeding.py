"""Seeded weights."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def seeded(build: Callable[[], Model], seed: int = 0) -> Model:
    """A model in eval mode. Its norms and biases are random too, as fresh ones are 0 and 1 and hide mistakes."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = build()
        for name, tensor in model.state_dict().items():
            if name.endswith(("bias", "running_mean")):
                tensor.normal_(0, 0.1)
            elif tensor.is_floating_point() and tensor.dim() <= 1:
                tensor.uniform_(0.5, 1.5)
            elif tensor.dim() > 1:
                tensor.mul_(2)  # PyTorch's default lets the signal fade until only the biases are left.
    return model.eval()
