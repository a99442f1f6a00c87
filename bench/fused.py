"""`python -m bench.fused` fails unless there is a GPU, and every encoder and the framing take their fused paths."""

import sys

import torch

import fastenc
from bench.harness import DEVICE, GPU
from bench.workloads import CONTEXTUAL, GPU_JOBS, ONE_CLIP, OPENING, noise
from fastenc.ops.framing import FrameStore


def _pool_step(model):
    pool = fastenc.StreamPool(model, capacity=1)
    pool.push(pool.open(), noise(OPENING, 80))
    return fastenc.explain(pool.step)


@torch.no_grad()
def fallbacks(jobs=ONE_CLIP + GPU_JOBS[:4], dtypes=(torch.float32, torch.bfloat16)):
    """A line for each op that did not run as a kernel, with the default backend."""
    for dtype in dtypes:
        for job in jobs:
            model, (x, lengths) = job.encoder.alone(DEVICE, dtype), job.encoder.inputs(job.sizes)
            x = x if isinstance(model, fastenc.BeatsEncoder) else x.to(dtype)
            steps = fastenc.explain(model, x, lengths) + (
                _pool_step(model) if job.encoder == CONTEXTUAL else ()
            )
            yield from (
                f"{job}, {dtype}: {s.op}: {s.reason}" for s in dict.fromkeys(steps) if s.path != "triton"
            )
    if FrameStore(1, 4, 2, 1, dtype=torch.float32, device=DEVICE).backend != "native":
        yield f"framing: the extension has no code for {DEVICE}"


def main():
    if not GPU:
        return "PyTorch sees no GPU"
    found = list(fallbacks())
    torch.cuda.synchronize()
    if found:
        return "\n".join(["Fell back from the fused path:", *found])
    print(f"Every path is fused on {torch.cuda.get_device_name()}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
