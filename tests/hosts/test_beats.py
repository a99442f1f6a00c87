"""BEATs inside ESPnet. These run against whichever of 202611 and 202511 is installed."""

from importlib import import_module

import pytest
import torch

import fastenc
from fastenc.testing.beats import NARROW
from tests.support.beats import clips, each_alone
from tests.support.hosts import OLD_ESPNET, Beats, called_modules, host_class, theirs, twins
from tests.support.models import assert_near

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:--activation-fn")
pretraining = pytest.mark.skipif(OLD_ESPNET, reason="202511 has no pre-training")
VARIANTS = [
    {},
    {"config": {"deep_norm": False, "layer_norm_first": True, "activation_fn": "gelu_fast"}},
    {"config": {"relative_position_embedding": False, "activation_fn": "linear"}, "max_layer": 1},
    {"config": {"activation_fn": "glu", "deep_norm": False}, "use_weighted_representation": True},
    {"config": {"use_flash_attn": True}, "downsampling_rate": 2},
]


@pytest.mark.parametrize("changes", VARIANTS)
@torch.no_grad()
def test_padded_batches(changes):
    (fast, slow), (x, lengths) = twins(Beats, **changes), clips(9000, 3300, 6100, fill=0.0)
    assert not called_modules(fast, x, lengths)
    y, counts, _ = fast(x, lengths)
    expected, expected_counts = each_alone(slow, x, lengths)
    assert_near(y, expected)
    assert torch.equal(counts, expected_counts)
    x = clips(9000, 3300, 6100)[0]
    with fastenc.options(padding="upstream"):
        torch.testing.assert_close(fast(x, lengths), slow(x, lengths), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_short_clips_are_extended_as_that_release_does():
    (fast, slow), (x, lengths) = twins(Beats), clips(3300, 3100, 2900)
    expected, counts = each_alone(slow, x, lengths)
    torch.testing.assert_close(fast(x, lengths), (expected, counts, None), rtol=1e-3, atol=1e-3)
    with fastenc.options(padding="upstream"):
        args = x[1:, :3100], lengths[1:]
        torch.testing.assert_close(fast(*args), slow(*args), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_extract_features_returns_what_that_release_does(masked):
    (fast, slow), (x, lengths) = twins(Beats), clips(9000, 4000)
    mask = torch.arange(9000) >= lengths[:, None] if masked else None
    with fastenc.options(padding="upstream"):
        results = fast.extract_features(x, mask), slow.extract_features(x, mask)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_augmentation_draws_what_the_host_draws():
    args, outputs = clips(9000, 6000), []
    for model in twins(Beats, roll_augment=True, specaug_config={"time_mask_width_range": [0, 9]}):
        torch.manual_seed(1)
        outputs.append(model.train()(*args)[0])
    assert_near(*outputs)


@torch.no_grad()
def test_the_host_keeps_its_statistics_and_its_checkpoint(tmp_path):
    slow, args = theirs(Beats), clips(5000)
    torch.save({"cfg": NARROW, "model": slow.state_dict()}, tmp_path / "beats.pt")
    fast = fastenc.accelerate(host_class(Beats)(1, str(tmp_path / "beats.pt")).eval())
    fast.patch_embedding.weight.zero_()
    fast.reload_pretrained_parameters()
    assert [name for name, _ in fast.named_parameters()] == [name for name, _ in slow.named_parameters()]
    assert_near(fast(*args)[0], slow(*args)[0])


@pretraining
def test_pretraining_and_the_tokenizer_are_left_to_espnet():
    with pytest.raises(fastenc.InputError, match="since it is set up for pre-training"):
        fastenc.accelerate(theirs(Beats, is_pretraining=True))
    with pytest.raises(fastenc.InputError, match="BeatsTokenizer was left alone"):
        fastenc.accelerate(import_module("espnet2.beats.tokenizer").BeatsTokenizer(tokenizer_config=NARROW))


@pretraining
@torch.no_grad()
def test_pretraining_that_is_switched_on_later():
    args, outputs = clips(9000, 6000), []
    for model in twins(Beats):
        model.is_pretraining = True
        torch.manual_seed(1)
        outputs.append(model(*args))
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
