"""Training reproduces ESPnet's, apart from its bugs."""

import numpy as np
import pytest
import torch

from fastenc import BeatsEncoder
from fastenc.testing.beats import BASE
from fastenc.testing.originals import original
from tests.support.beats import clips, each_alone, narrow, pair
from tests.support.models import assert_near


def step(model, x, lengths, seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    model.zero_grad()
    y, counts, _ = model(x.clone(), lengths)
    (y * torch.linspace(-1, 1, y.numel(), device=y.device).view_as(y).sin()).sum().backward()
    return y, counts, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(actual, expected):
    assert_near(actual[0], expected[0])
    assert actual[1].tolist() == expected[1].tolist()
    assert actual[2].keys() == expected[2].keys()
    for name, gradient in expected[2].items():
        if not name.endswith("k_proj.bias"):  # Softmax ignores it, so its gradient is rounding noise.
            assert_near(actual[2][name], gradient)


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({}, {}),
        ({"deep_norm": False, "layer_norm_first": True, "activation_fn": "glu"}, {}),
        (
            {"relative_position_embedding": False},
            {"use_weighted_representation": True, "downsampling_rate": 2},
        ),
    ],
)
def test_outputs_and_gradients_on_a_padded_batch(trainable, config, arguments):
    (ours, theirs), (x, lengths) = pair(trainable, config, **arguments), clips(9000, 5400, 2900)
    assert_same_step(step(ours.train(), x.to(trainable), lengths), step(theirs.train(), x, lengths))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "arguments",
    [
        {"specaug_config": {"time_mask_width_range": 10}},
        {"specaug_config": {"time_mask_width_ratio_range": [0.1, 0.3], "replace_with_zero": False}},
        {"specaug_config": {"apply_time_mask": False, "apply_time_warp": False, "freq_mask_width_range": 60}},
        {"roll_augment": True, "roll_interval": 700},
        {"config": {"encoder_layers": 4, "encoder_layerdrop": 0.5}},
    ],
    ids=["widths", "ratios", "frequency", "roll", "layerdrop"],
)
def test_a_seed_gives_espnets_augmentation(arguments, seed):
    (ours, theirs), inputs = pair(**arguments), clips(9000, 5400)
    assert_same_step(step(ours.train(), *inputs, seed), step(theirs.train(), *inputs, seed))
    assert_near(ours.eval()(*inputs)[0], each_alone(theirs.eval(), *inputs)[0])


@pytest.mark.parametrize("name", ["dropout", "attention_dropout", "activation_dropout", "dropout_input"])
def test_each_dropout_acts_only_in_training(name):
    model, inputs = narrow(config={name: 0.5}), clips(6000)
    assert torch.equal(model(*inputs)[0], narrow()(*inputs)[0])
    assert not torch.allclose(model.train()(*inputs)[0], model(*inputs)[0], atol=1e-2)


def test_a_short_clip_does_not_poison_the_batch():
    model, (x, lengths) = narrow(roll_augment=True), clips(6000, 1000, 0)
    y, counts, gradients = step(model.train(), x, lengths)
    assert counts.tolist() == [16, 8, 8]
    assert all(value.isfinite().all() for value in (y, *gradients.values()))


def test_layer_wise_decay_scales_gradients():
    inputs = clips(6000)
    plain, decayed = (
        step(narrow(config={"layer_wise_gradient_decay_ratio": r}).train(), *inputs) for r in (1, 0.5)
    )
    assert torch.equal(plain[0], decayed[0])
    for name, factor in ("encoder.layers.1.fc1", 1), ("encoder.layers.0.fc1", 0.5), ("patch_embedding", 0.25):
        assert_near(decayed[2][f"{name}.weight"], factor * plain[2][f"{name}.weight"])


def test_in_eval_gradients_reach_the_waveform_and_skip_the_padding():
    (ours, theirs), (x, lengths) = pair(), clips(6000, 3300, fill=torch.nan)
    x.requires_grad_()
    actual, expected = (
        torch.autograd.grad(y[..., 0].sum(), x)[0]
        for y in (ours(x, lengths)[0], each_alone(theirs, x, lengths)[0])
    )
    assert_near(actual, expected)


@pytest.mark.parametrize("deep_norm", [False, True])
def test_fresh_weights_have_espnets_scale(deep_norm):
    config = BASE | {
        "encoder_layers": 2,
        "encoder_embed_dim": 192,
        "encoder_ffn_embed_dim": 64,
        "deep_norm": deep_norm,
    }
    ours, theirs = (
        kind(1, beats_config=config).state_dict() for kind in (BeatsEncoder, original(BeatsEncoder))
    )
    for name, weight in ours.items():
        assert weight.norm() == pytest.approx(theirs[name].norm(), rel=0.25), name
