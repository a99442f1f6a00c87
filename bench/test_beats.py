"""BEATs base from the waveform, and its attention and other ops alone."""

import sys
import warnings
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from bench.harness import DEVICE, GPU, check_agreement
from bench.memory import peak_megabytes
from bench.workloads import noise
from fastenc import BeatsEncoder, kaldi, ops, relative
from fastenc.layout import Layout
from fastenc.models.beats.positions import run_position_conv
from fastenc.parameters import LayerNorm
from fastenc.precision import compute_dtype
from fastenc.reference import host
from fastenc.testing.beats import BASE, seeded_beats
from fastenc.testing.originals import original

# With `use_flash_attn`, upstream leaves attention dropout on in eval mode.
CONFIG = BASE | {"attention_dropout": 0.0}
CLIPS, WIDTH, HEADS = 32 if GPU else 2, 768, 12


def tokens_in(samples):
    return kaldi.frames_in(samples) // 16 * 8


def flops(lengths):
    front = 256 * 512 + 512 * WIDTH + 128 * 48 * WIDTH
    return sum(2 * n * (front + 12 * (12 * WIDTH**2 + 2 * n * WIDTH)) for n in map(tokens_in, lengths))


def _avex(ours):
    """avex's BEATs by itself, since the package's top level imports its whole training stack."""
    if (package := find_spec("avex")) is None or find_spec("pydantic") is None:
        warnings.warn("avex is left out: pip install pydantic && pip install --no-deps avex", stacklevel=1)
        return None
    spec = spec_from_file_location("avex_beats", Path(package.origin).parent / "models/beats/__init__.py")
    sys.modules[spec.name] = library = module_from_spec(spec)
    spec.loader.exec_module(library)
    model = library.BEATs(library.BEATsConfig(**CONFIG, fbank_mean=ours.fbank_mean, fbank_std=ours.fbank_std))
    model.load_state_dict(ours.state_dict(), strict=False)
    return model.eval().to(DEVICE)


@pytest.fixture(scope="module")
def models():
    espnet = original(BeatsEncoder)
    plain = seeded_beats(lambda: espnet(1, beats_config=CONFIG))
    ours, flash = BeatsEncoder(beats_config=CONFIG), espnet(1, beats_config=CONFIG | {"use_flash_attn": True})
    for model in ours, flash:
        model.load_state_dict(plain.state_dict())
    return *(model.eval().to(DEVICE) for model in (ours, plain, flash)), _avex(ours)


@pytest.fixture(autouse=True)
def _affordable(precision):
    if precision == "bf16" and host.product_dtype(noise(1).bfloat16()) != torch.bfloat16:
        pytest.skip("this CPU emulates bf16, which makes every peer about ten times slower")


def _calls(models, lengths):
    """Each contender on one batch. Only a ragged one gives avex a mask to pay for."""
    ours, plain, flash, avex = models
    x, counts = 0.1 * noise(len(lengths), max(lengths)), torch.tensor(lengths, device=DEVICE)
    mask = None if len(set(lengths)) == 1 else torch.arange(x.shape[1], device=DEVICE) >= counts[:, None]
    espnets = {"fastenc": ours, "upstream": plain, "use_flash_attn": flash}
    calls = {name: lambda model=model: model(x, counts)[0] for name, model in espnets.items()}
    return calls if avex is None else calls | {"avex": lambda: avex(x, mask)[0]}


def _peaks(calls):
    return {f"{name} MB": peak_megabytes(call) for name, call in calls.items()}


@pytest.mark.parametrize(("clips", "seconds"), [(1, 1), (1, 10), (CLIPS, 10), (1, 120)])
def test_beats(race, models, clips, seconds):
    if seconds > 60 and not GPU:
        pytest.skip("each peer would take minutes and many GB; test_two_minutes runs fastenc alone")
    lengths = [seconds * kaldi.SAMPLE_RATE] * clips
    calls = _calls(models, lengths)
    peaks = _peaks(calls)
    race(calls.pop("fastenc"), calls.pop("upstream"), peers=calls, flops=flops(lengths), extra=peaks)


def test_two_minutes(benchmark, models, precision, capsys):
    call, peaks = _calls(models, [120 * kaldi.SAMPLE_RATE])["fastenc"], []
    benchmark.pedantic(lambda: peaks.append(peak_megabytes(call)), warmup_rounds=int(GPU))
    benchmark.extra_info["fastenc MB"] = peaks[-1]
    with capsys.disabled():
        print(f"\nBEATs on 120 s, {precision}: a peak of {peaks[-1]:.0f} MB beyond the weights")
    assert peaks[-1] < 2000


def test_beats_ragged(race, models, precision):
    """Clips of 1 to 20 s. `unpadded` is fastenc on as much audio, cut evenly."""
    lengths = torch.linspace(1, 20, CLIPS).mul(kaldi.SAMPLE_RATE).long().tolist()
    calls = _calls(models, lengths)
    # Only the longest clip has no padding for the peers to read.
    peaks, outputs = {}, []
    for name, call in calls.items():
        peaks[f"{name} MB"] = peak_megabytes(lambda call=call: outputs.append(call()[-1]))
        check_agreement(outputs[0], outputs[-1], precision)
    peers = calls | {"unpadded": _calls(models, [sum(lengths) // CLIPS] * CLIPS)["fastenc"]}
    ours, upstream = peers.pop("fastenc"), peers.pop("upstream")
    race(
        ours,
        upstream,
        peers=peers,
        flops=flops(lengths),
        compare=False,
        extra=peaks,
        rounds=None if GPU else 2,
    )


@pytest.mark.parametrize(("clips", "seconds"), [(CLIPS, 10), (1, 120 if GPU else 30)])
def test_relative_attention(race, request, models, clips, seconds):
    """The upstream is SDPA with a materialised bias. Layers share the ungated part, so it is made once."""
    attention, length = models[0].encoder.layers[0].self_attn, tokens_in(seconds * kaldi.SAMPLE_RATE)
    qkv = noise(clips * length, 3 * WIDTH)
    qkv = qkv.to(compute_dtype(qkv))
    q, k, v = qkv.view(clips, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    table, layout = attention.table(DEVICE).to(qkv.dtype), Layout.uniform(clips, length, DEVICE)
    gate = relative.Gate(attention.grep_linear.weight, attention.grep_linear.bias, attention.grep_a.flatten())
    bias = relative.reversed_bias(table, length).flip(1).contiguous()
    line = torch.cat((bias[:, 1:, 0].flip(1), bias[:, 0]), 1)

    def gates():
        return relative.gate_values(attention.grep_linear(q).transpose(1, 2), gate.scale).mT.to(q.dtype)

    def rows(y):
        return y.transpose(1, 2).reshape(-1, WIDTH)

    def flex():
        gain = gates().contiguous()
        return rows(
            fused(q, k, v, lambda logit, b, h, i, j: logit + gain[b, h, i] * line[h, j - i + length - 1])
        )

    fused = torch.compile(flex_attention, dynamic=False)
    calls = {
        "fastenc": lambda: ops.relative_attention(qkv, layout, None, table, gate, HEADS),
        "upstream": lambda: rows(F.scaled_dot_product_attention(q, k, v, gates()[..., None] * bias)),
    }
    # On the CPU, FlexAttention goes through a C++ compiler.
    peers = {"FlexAttention": flex} if GPU or request.config.getoption("compiled") else {}
    race(
        *calls.values(), peers=peers, flops=4 * len(qkv) * length * WIDTH, compiles=False, extra=_peaks(calls)
    )


@pytest.mark.parametrize("op", ["kaldi_fbank", "patch_embed", "position_conv", "add_norm"])
def test_beats_op(race, models, op):
    ours, theirs = models[:2]
    audio, batch = 0.1 * noise(CLIPS, 160000), noise(CLIPS, 496, WIDTH)
    spectra, x, layout = noise(CLIPS, 1, 992, 128), batch.flatten(0, 1), Layout.uniform(CLIPS, 496, DEVICE)
    y, first, last = x.flip(0).to(compute_dtype(x)), ours.layer_norm, ours.encoder.layer_norm
    first, last = (LayerNorm(norm.weight, norm.bias, norm.eps) for norm in (first, last))
    mine, peer, macs = {
        "kaldi_fbank": (lambda: ours.preprocess(audio), lambda: theirs.preprocess(audio), 0),
        "patch_embed": (
            lambda: ops.patch_embed(spectra.view(-1, 128), ours.patch_embedding.weight, None, first),
            lambda: theirs.layer_norm(theirs.patch_embedding(spectra).flatten(2).mT).flatten(0, 1),
            256 * 512,
        ),
        "position_conv": (
            lambda: run_position_conv(ours.encoder.pos_conv, x, layout),
            lambda: theirs.encoder.pos_conv(batch.mT).mT.flatten(0, 1),
            128 * 48 * WIDTH,
        ),
        "add_norm": (
            lambda: ops.add_norm(y, x, 2.2, last),
            lambda: theirs.encoder.layer_norm(x * 2.2 + y),
            0,
        ),
    }[op]
    race(mine, peer, flops=2 * len(x) * macs, traffic=3 * x.nbytes if op == "add_norm" else 0)
