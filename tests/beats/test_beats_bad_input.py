import sys

import pytest
import torch

from fastenc import BeatsEncoder, InputError
from fastenc.testing.beats import NARROW
from tests.support.beats import clips, narrow

X, N = torch.zeros(2, 4000), torch.tensor([4000, 3000])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X[0], N), r"xs_pad has shape \(4000,\); expected \(batch, samples\)"),
        (lambda m: m(X.view(2, -1, 2), N), r"xs_pad has shape \(2, 2000, 2\)"),
        (lambda m: m(X.numpy(), N), "xs_pad is a ndarray"),
        (lambda m: m(X.short(), N), "xs_pad has dtype torch.int16"),
        (lambda m: m(X.to("meta"), N), "xs_pad is on meta"),
        (lambda m: m(X[:0], N[:0]), "at least one clip"),
        (lambda m: m(X, N + 1), r"ilens\[0\] is 4001"),
        (lambda m: m(X, N / 4000), r"ilens\[1\] is 0.75"),
        (lambda m: m(X, N[:1]), "ilens has shape"),
        (lambda m: m(X, N, waveform_input=False), r"expected \(batch, frames, mels\)"),
        (lambda m: m(X[..., None], N, waveform_input=False), "1 mels; expected at least 16"),
        (lambda m: m.extract_features(X, X[:, 1:] > 0), "padding_mask has shape"),
        (lambda m: m.extract_features(X, max_layer=3), "max_layer is 3; expected at most 2"),
        (lambda m: m.extract_features(X, max_layer=0), "max_layer is 0; expected 1"),
        (lambda m: m.preprocess(X[:, :399]), "399 samples"),
        (lambda m: m.forward_padding_mask(X[..., None], X[:, :9] > 0), "4000 steps"),
    ],
)
def test_calls(call, message):
    with pytest.raises(InputError, match=message):
        call(narrow(use_weighted_representation=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {"layer_norm_first": True}}, "deep_norm and layer_norm_first"),
        ({"config": {"activation_fn": "swish"}}, "activation_fn is 'swish'"),
        ({"config": {"encoder_attention_heads": 5}}, "multiple of encoder_attention_heads"),
        ({"config": {"input_patch_size": -1}}, "input_patch_size is -1"),
        ({"config": {"dropout": 2}}, "dropout is 2"),
        ({"config": {"max_distance": 4}}, "max_distance is 4"),
        ({"max_layer": -1}, "max_layer is -1"),
        ({"downsampling_rate": 0}, "downsampling_rate is 0"),
        ({"fbank_std": 0}, "fbank_std is 0"),
        ({"add_positional_information": True}, "max_positions is None"),
        ({"specaug_config": {"time_mask": 3}}, r"specaug_config has \['time_mask'\]"),
        ({"specaug_config": {}}, "specaug_config sets 0 of"),
        ({"specaug_config": {"time_mask_width_range": [5, 2]}}, r"time_mask_width_range is \[5, 2\]"),
        ({"is_pretraining": True}, "is_pretraining"),
    ],
)
def test_constructor(arguments, message):
    with pytest.raises(InputError, match=message):
        narrow(**arguments)


@pytest.mark.parametrize(
    "arguments", [{"adapter_config": "a.json"}, {"add_positional_information": True, "max_positions": 9}]
)
def test_without_transformers_the_error_names_the_extra(monkeypatch, arguments):
    for model in "bart", "wav2vec2_conformer":
        monkeypatch.setitem(sys.modules, f"transformers.models.{model}.modeling_{model}", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        BeatsEncoder(beats_config=NARROW, **arguments)


@pytest.mark.parametrize("training", [False, True])
def test_inputs_stay_untouched(training):
    model = narrow(roll_augment=True, specaug_config={"time_mask_width_range": 9}).train(training)
    for waveform, inputs in (
        (True, clips(6000, 900)),
        (False, (torch.randn(2, 40, 128), torch.tensor([40, 3]))),
    ):
        before = [tensor.clone() for tensor in inputs]
        model(*inputs, waveform_input=waveform)[1].zero_()
        assert all(map(torch.equal, inputs, before))


def test_an_overridden_front_end_is_not_silently_skipped():
    model = BeatsEncoder(beats_config=NARROW)
    model.preprocess = lambda source: source
    with pytest.raises(InputError, match="preprocess is overridden"):
        model(torch.zeros(1, 4000), torch.tensor([4000]))
