"""A pool's own copy of an encoder. Nothing changes its weights, so they can lie as the ops read them."""

import copy
from typing import TypeVar

import torch
from torch import nn

from fastenc.models import children
from fastenc.models.contextual.layer import weights_of

Encoder = TypeVar("Encoder", bound=nn.Module)


def snapshot(encoder: Encoder, width: int) -> Encoder:
    twin = copy.deepcopy(encoder).eval().requires_grad_(False)
    for module in twin.modules():
        if children.stock(module, nn.Conv2d) and children.ordinary(module.weight):
            module.weight.data = module.weight.contiguous(memory_format=torch.channels_last)
        elif (found := weights_of(module, width)) is not None:
            weights = found.query.weight, found.key.weight, found.value.weight
            for weight, place in zip(weights, torch.stack(weights), strict=True):
                weight.data = place
    return twin
