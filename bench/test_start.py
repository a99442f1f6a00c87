"""The first call in a fresh process. What the other peers spend on export and compilation is in their rows."""

import json
import os
import subprocess
import sys

import torch

from bench.harness import GPU, scale
from bench.provenance import ROOT
from bench.rows import each
from bench.workloads import ONE_CLIP
from fastenc.testing.originals import module_of


@each(ONE_CLIP[-1:] if scale.tiny else ONE_CLIP)
def test_first_call(record, job, tmp_path):
    encoder, path = job.encoder, tmp_path / "inputs.pt"
    torch.save(encoder.inputs(job.sizes), path)

    def start(module):
        arguments = module, encoder.kind.__name__, json.dumps(encoder.keywords()), path
        printed = subprocess.check_output(
            [sys.executable, "-m", "bench.first_call", *arguments],
            cwd=ROOT,
            env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton")},
        )
        return json.loads(printed.splitlines()[-1])

    starts = {"fastenc": start("fastenc")}
    if GPU:
        starts["fastenc, kernels on disk"] = start("fastenc")
    record({"starts": starts | {"upstream": start(module_of(encoder.kind))}})
