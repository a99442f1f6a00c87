"""Upstream's own objects after `fastenc.accelerate`, beside untouched ones."""

import fastenc
from bench.harness import GPU
from bench.rows import each
from bench.workloads import BEATS, CONV, ONE_CLIP, Contextual, Ecapa, Job, shared_twins

_JOBS = Job(Ecapa(512), 4, 1.5), Job(Contextual(256, 8), 1, 5), Job(BEATS, 1, 1), Job(CONV, 1, 4)


@each(ONE_CLIP if GPU else _JOBS, "`accelerate`: {}")
def test_accelerate(race, job):
    theirs, inputs = shared_twins(job.encoder)[1], job.encoder.inputs(job.sizes)
    ours = type(theirs)(**job.encoder.keywords()).eval().to(inputs[0].device)
    ours.load_state_dict(theirs.state_dict())
    fastenc.accelerate(ours, quiet=True)
    race(lambda: ours(*inputs), lambda: theirs(*inputs), flops=job.flops)
