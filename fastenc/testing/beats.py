"""BEATs' published architecture, and weights for it under which every part shows in the output."""

from collections.abc import Callable

import torch

from fastenc.testing.seeding import Model, seeded

BASE = {"deep_norm": True, "relative_position_embedding": True, "gru_rel_pos": True, "max_distance": 800}
LARGE = BASE | {
    "encoder_layers": 24,
    "encoder_embed_dim": 1024,
    "encoder_ffn_embed_dim": 4096,
    "encoder_attention_heads": 16,
}
NARROW = BASE | {
    "embed_dim": 20,
    "encoder_layers": 2,
    "encoder_embed_dim": 24,
    "encoder_ffn_embed_dim": 40,
    "encoder_attention_heads": 2,
    "conv_pos": 8,
    "conv_pos_groups": 2,
    "num_buckets": 16,
    "max_distance": 20,
    "dropout": 0.0,
    "attention_dropout": 0.0,
}


def seeded_beats(build: Callable[[], Model]) -> Model:
    """Fresh BEATs weights are so small that attention is uniform, and its bias and gate do nothing."""
    model, generator = seeded(build), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if not weight.requires_grad:
                weight.fill_(1)  # ESPnet's mask convolutions.
            elif name.endswith(("relative_attention_bias.weight", "grep_a", "layer_weights")):
                weight.normal_(0, 1, generator=generator)
            elif weight.dim() == 2:
                weight.normal_(0, weight.shape[1] ** -0.5, generator=generator)
    return model
