"""SpeechBrain's model folders: `hyperparams.yaml`, and the files that its pretrainer names."""

import ast
import posixpath
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastenc.errors import InputError
from fastenc.models.ecapa.classifier import Classifier, Linear
from fastenc.models.ecapa.model import ECAPA_TDNN
from fastenc.models.ecapa.tdnn import BatchNorm1d, Conv1d
from fastenc.pretrained.audio import check_rate
from fastenc.pretrained.batches import Batch, Rows
from fastenc.pretrained.documents import Document, Tagged, accepted
from fastenc.pretrained.encoder import Encoder
from fastenc.pretrained.fbank import SAMPLE_RATE, LogMel, Normalise, speechbrain_fbank
from fastenc.pretrained.sources import Source
from fastenc.pretrained.weights import check_counts, configuring, read_tensors, restored, tensor_of

_FBANK = "!new:speechbrain.lobes.features.Fbank"
_NORMALISATION = "!new:speechbrain.processing.features.InputNormalization"
_ECAPA = "!new:speechbrain.lobes.models.ECAPA_TDNN.ECAPA_TDNN"
_ACTIVATIONS = {
    f"!name:torch.nn.{kind.__name__}": kind
    for kind in (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.PReLU, nn.Mish)
}


class Speaker(Encoder):
    """ECAPA-TDNN: one vector for each clip."""

    def __init__(self, model: ECAPA_TDNN, front: LogMel, sample_rate: int, recipe: dict[str, Any]) -> None:
        super().__init__(model, sample_rate, recipe)
        self.front, self.hop = front, front.hop
        # A convolution cannot mirror more frames than a clip has.
        reach = max(c.dilation * (c.kernel_size - 1) // 2 for c in model.modules() if isinstance(c, Conv1d))
        self.least = max(1, reach * front.hop + front.size % 2)

    def _budget(self, gpu: bool) -> int:
        return 1 << 16 if gpu else 2048

    def _forward(self, batch: Batch) -> Rows:
        x, counts = self.front(batch)
        return Rows(self.model(x.to(self.dtype), counts.double() / x.shape[1])[:, 0])


class _Cosines(Classifier):
    """The speaker recipe's classifier, on (batch, input_size)."""

    def __init__(
        self, input_size: int, lin_blocks: int = 0, lin_neurons: int = 192, out_neurons: int = 1211
    ) -> None:
        super().__init__(input_size, torch.get_default_device(), lin_blocks, lin_neurons, out_neurons)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, None])[:, 0]


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _log_probabilities(
    input_shape: Sequence[Any],
    activation: type[nn.Module] = nn.LeakyReLU,
    lin_blocks: int = 1,
    lin_neurons: int = 512,
    out_neurons: int = 1211,
) -> nn.Module:
    """The x-vector recipe's classifier, which the language identifiers put on ECAPA."""
    widths = [input_shape[-1], *[lin_neurons] * lin_blocks]
    blocks = {
        f"block_{i}": _named(
            linear=Linear(width, lin_neurons), act=activation(), norm=BatchNorm1d(lin_neurons)
        )
        for i, width in enumerate(widths[:-1])
    }
    return _named(
        act=activation(),
        norm=BatchNorm1d(widths[0]),
        DNN=_named(**blocks),
        out=Linear(widths[-1], out_neurons),
        softmax=nn.LogSoftmax(1),
    )


_CLASSIFIERS: dict[str, Any] = {
    "!new:speechbrain.lobes.models.ECAPA_TDNN.Classifier": _Cosines,
    "!new:speechbrain.lobes.models.Xvector.Classifier": _log_probabilities,
}


def with_activation(settings: dict[str, Any]) -> dict[str, Any]:
    """Constructor arguments, with the activation's class in place of its name."""
    if "activation" not in settings:
        return settings
    if (name := str(settings["activation"])) not in _ACTIVATIONS:
        raise InputError(
            f"activation is {name}, which is not implemented; expected one of {list(_ACTIVATIONS)}"
        )
    return settings | {"activation": _ACTIVATIONS[name]}


class _Folder:
    def __init__(self, source: Source, document: Document) -> None:
        self.source, self.document = source, document
        self.recipe: dict[str, Any] = {}

    def part(self, role: str) -> Any:
        """The object that SpeechBrain's inference classes would use as `role`."""
        modules = self.document.mapping("modules", self.document.get("modules"))
        return self.document.follow(modules[role]) if role in modules else self.document.get(role)

    def settings(self, role: str, tag: str, build: Any, **rules: Any) -> dict[str, Any]:
        if not isinstance(part := self.part(role), Tagged) or part.tag != tag:
            found = part.tag if isinstance(part, Tagged) else "missing" if part is None else "not an object"
            raise InputError(
                f"{role} in {self.document.name} is {found}; expected {tag}, the one implemented"
            )
        self.recipe[role] = accepted(role, self.document.arguments(role, part), build, **rules)
        return self.recipe[role]

    def files(self, role: str) -> list[str]:
        """Where the state of `role` may be. A path elsewhere stands for the file of that name here."""
        document, part, names = self.document, self.part(role), []
        saver = document.mapping("pretrainer", document.get("pretrainer") or document.get("checkpointer"))
        paths = document.mapping("paths", saver.get("paths"))
        saved = document.mapping("loadables", saver.get("loadables") or saver.get("recoverables"))
        for key in [key for key, value in saved.items() if part and document.follow(value) is part] or [role]:
            if isinstance(path := document.follow(paths.get(key)), str):
                root = f"{document.get('pretrained_path')}".rstrip("/") + "/"
                names += [path[len(root) :]] * path.startswith(root) + [posixpath.basename(path)]
            names.append(f"{key}.ckpt")
        return [posixpath.join(posixpath.dirname(document.name), name) for name in dict.fromkeys(names)]

    def find(self, role: str, *others: str) -> str | None:
        return next(filter(self.source.has, [*self.files(role), *others]), None)

    def need(self, role: str) -> str:
        if (name := self.find(role)) is None:
            raise InputError(f"has no {self.files(role)[0]}; expected it beside {self.document.name}")
        return name

    def module(self, role: str, tag: str, build: Any) -> Any:
        settings, name = self.settings(role, tag, build, unused=["device"]), self.need(role)
        check_counts(settings)
        return restored(lambda: build(**with_activation(settings)), read_tensors(self.source, name), name)

    def normalisation(self, role: str) -> Normalise:
        def build(std_norm: bool = True, norm_type: str = "global", epsilon: float = 1e-10) -> Normalise:
            if norm_type in ("sentence", "batch"):  # The same for one clip, but for what is floored.
                return Normalise(True, std_norm, epsilon if norm_type == "sentence" else epsilon**0.5)
            if norm_type != "global":
                raise InputError(
                    f"norm_type is {norm_type}, which is not implemented; expected sentence or global"
                )
            state = read_tensors(self.source, name := self.need(role))
            mean, std = (tensor_of(name, state, key) for key in ("glob_mean", "glob_std"))
            return Normalise(True, std_norm, epsilon, (mean, std))

        fixed = {"mean_norm": True, "length_dim": 1, "avg_factor": None}
        unused = "update_until_epoch", "avoid_padding_norm", "device", "requires_grad"
        settings = self.settings(role, _NORMALISATION, build, fixed=fixed, unused=unused)
        with configuring(role):
            return build(**settings)


def load_speechbrain(source: Source, document: Document) -> Encoder:
    folder = _Folder(source, document)
    normalise = folder.normalisation("mean_var_norm")
    fbank = folder.settings(
        "compute_features",
        _FBANK,
        partial(speechbrain_fbank, normalise),
        fixed={"deltas": False, "context": False, "requires_grad": False, "filter_shape": "triangular"},
        unused=("left_frames", "right_frames", "param_change_factor", "param_rand_factor"),
    )
    rate = check_rate("Fbank's sample_rate", fbank.get("sample_rate", SAMPLE_RATE))
    rate = folder.document.arguments("audio_normalizer", folder.part("audio_normalizer")).get(
        "sample_rate", rate
    )
    with configuring("compute_features"):
        front = speechbrain_fbank(normalise, **fbank)
    model = folder.module("embedding_model", _ECAPA, ECAPA_TDNN)
    if (width := folder.recipe["embedding_model"]["input_size"]) != front.mels:
        raise InputError(f"embedding_model has input_size {width}; expected Fbank's {front.mels} mels")
    encoder = Speaker(model, front, rate, folder.recipe)
    _add_heads(encoder, folder)
    return encoder


def _add_heads(encoder: Encoder, folder: _Folder) -> None:
    """A folder that lacks these still gives embeddings."""
    encoder.lacks["normalized"] = "the model has no mean_var_norm_emb with its statistics"
    if folder.part("mean_var_norm_emb") and folder.find("mean_var_norm_emb"):
        normalise = folder.normalisation("mean_var_norm_emb")
        if not normalise.per_clip:
            encoder.heads["normalized"] = normalise
    if (tag := getattr(folder.part("classifier"), "tag", None)) is None or not folder.find("classifier"):
        return
    if tag not in _CLASSIFIERS:
        encoder.lacks["scores"] = f"its classifier is {tag}; expected one of {list(_CLASSIFIERS)}"
        return
    encoder.heads["scores"] = head = folder.module("classifier", tag, _CLASSIFIERS[tag])
    with configuring("classifier does not fit embedding_model"), torch.no_grad():
        classes = head.float()(torch.zeros(1, len(encoder.model.state_dict()["fc.conv.bias"])).float()).shape[
            1
        ]
    beside = posixpath.join(posixpath.dirname(folder.document.name), "label_encoder.txt")
    if name := folder.find("label_encoder", beside):
        encoder.labels = _labels(name, folder.source.text(name), classes)


def _labels(name: str, text: str, classes: int) -> list[str]:
    """Lines of `'label' => index`, up to a rule of equals signs."""
    labels: dict[int, str] = {}
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if (line := line.strip()).startswith("==="):
            break
        if line:
            label, _, index = line.rpartition("=>")
            try:
                place, label = int(index), str(ast.literal_eval(label.strip()))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise InputError(f"{name}:{number} is {line[:80]!r}; expected 'label' => index") from None
            if place in labels or not 0 <= place < classes:
                raise InputError(
                    f"{name}:{number} has index {place}; expected each of 0 to {classes - 1} once"
                )
            labels[place] = label
    if not labels:
        raise InputError(f"{name} has no labels; expected lines of 'label' => index")
    # Recipes often keep a classifier that is wider than their data.
    return [labels.get(index, str(index)) for index in range(classes)]
