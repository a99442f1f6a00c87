"""BEATs' other implementations: ESPnet's with `use_flash_attn`, and avex's, which is built on SDPA."""

import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import torch

from bench.harness import DEVICE
from bench.workloads import BEATS, Beats, shared_twins
from fastenc.testing.originals import original


@cache
def _flash():
    model = original(BEATS.kind)(**Beats(flash=True).keywords())
    model.load_state_dict(shared_twins(BEATS)[1].state_dict())
    return model.eval().to(DEVICE)


@cache
def _avex():
    """Its BEATs by itself, since the package's top level imports its whole training stack."""
    folder, ours = Path(find_spec("avex").origin).parent, shared_twins(BEATS)[0]
    spec = spec_from_file_location("avex_beats", folder / "models/beats/__init__.py")
    sys.modules[spec.name] = library = module_from_spec(spec)
    spec.loader.exec_module(library)
    config = BEATS.keywords()["beats_config"] | {"fbank_mean": ours.fbank_mean, "fbank_std": ours.fbank_std}
    model = library.BEATs(library.BEATsConfig(**config))
    model.load_state_dict(ours.state_dict(), strict=False)
    return model.eval().to(DEVICE)


def beats_peers(x, lengths):
    # Only a ragged batch gives avex a mask to pay for.
    mask = None if len(lengths.unique()) == 1 else torch.arange(x.shape[1], device=DEVICE) >= lengths[:, None]
    missing = [package for package in ("avex", "pydantic") if find_spec(package) is None]
    return {
        "use_flash_attn": lambda: _flash()(x, lengths),
        "avex": f"not installed: {', '.join(missing)}" if missing else lambda: _avex()(x, mask),
    }
