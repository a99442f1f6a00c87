"""SpeechBrain's inference classes, on a model folder."""

import pytest
import torch
from hyperpyyaml import load_hyperpyyaml

import fastenc
from fastenc.testing.seeding import seeded
from tests.support.beats import clips
from tests.support.hosts import called_modules, theirs
from tests.support.models import Ecapa, assert_near

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
THEIRS = "speechbrain.lobes.models.ECAPA_TDNN"
HYPERPARAMETERS = """
compute_features: !new:speechbrain.lobes.features.Fbank {n_mels: 20}
mean_var_norm: !new:speechbrain.processing.features.InputNormalization {norm_type: sentence, std_norm: False}
embedding_model: !new:PACKAGE.ECAPA_TDNN
    input_size: 20
    lin_neurons: 12
    channels: [24, 24, 24, 24, 40]
    attention_channels: 16
    res2net_scale: 3
    se_channels: 8
classifier: !new:PACKAGE.Classifier {input_size: 12, out_neurons: 3}
label_encoder: !new:speechbrain.dataio.encoder.CategoricalEncoder
modules:
    compute_features: !ref <compute_features>
    mean_var_norm: !ref <mean_var_norm>
    embedding_model: !ref <embedding_model>
    classifier: !ref <classifier>
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables:
        embedding_model: !ref <embedding_model>
        classifier: !ref <classifier>
        label_encoder: !ref <label_encoder>
    paths:
        label_encoder: FOLDER/label_encoder.txt
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for name, package in ("hyperparams", THEIRS), ("fastenc", "fastenc"):
        text = HYPERPARAMETERS.replace("PACKAGE", package).replace("FOLDER", str(folder))
        (folder / f"{name}.yaml").write_text(text)
    parts = seeded(lambda: torch.nn.ModuleDict(load_hyperpyyaml(text)["modules"]))
    torch.save(theirs(Ecapa).state_dict(), folder / "embedding_model.ckpt")
    torch.save(parts.classifier.state_dict(), folder / "classifier.ckpt")
    labels = load_hyperpyyaml(text)["label_encoder"]
    labels.update_from_iterable(["a", "b", "c"])
    labels.save(folder / "label_encoder.txt")
    return folder


def load(interface, folder, way="plain"):
    from speechbrain import inference

    if way == "patch":
        fastenc.patch()
    try:
        file = "fastenc.yaml" if way == "yaml" else "hyperparams.yaml"
        model = getattr(inference, interface).from_hparams(str(folder), file, run_opts={"device": "cpu"})
    finally:
        fastenc.unpatch()
    model.hparams.label_encoder.ignore_len()
    return fastenc.accelerate(model) if way == "accelerate" else model


@pytest.mark.parametrize("way", ["accelerate", "patch", "yaml"])
def test_encoder_classifier(folder, way):
    fast, slow = load("EncoderClassifier", folder, way), load("EncoderClassifier", folder)
    x = clips(8000, 8000)[0]
    assert fast.hparams.embedding_model is fast.mods.embedding_model
    assert not called_modules(fast.classify_batch, x)
    (scores, *_, labels), (expected, *_, expected_labels) = fast.classify_batch(x), slow.classify_batch(x)
    assert_near(scores, expected)
    assert labels == expected_labels


def test_speaker_recognition(folder):
    fast, slow = load("SpeakerRecognition", folder, "accelerate"), load("SpeakerRecognition", folder)
    args = clips(8000, 8000)[0], torch.randn(2, 6000) / 10
    assert not called_modules(fast.verify_batch, *args)
    torch.testing.assert_close(fast.verify_batch(*args), slow.verify_batch(*args))
