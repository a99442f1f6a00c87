"""One training step: forward, loss and backward. The optimiser would be the same for all, and is left out."""

import pytest
import torch

from bench.harness import DEVICE, GPU, check_agreement, first_tensor
from bench.rows import each
from bench.workloads import CPU_TRAINING, GPU_TRAINING, Conv, Ecapa
from fastenc.testing.contract import relative_error

# Rounding flips a few ReLUs, which moves gradients far more than outputs. A wrong formula moves them by about 1.
_GRADIENTS = {"fp32": 1e-2, "bf16": 0.5}


@pytest.mark.parametrize("precision", ["bf16" if GPU else "fp32"], indirect=True)
@each(GPU_TRAINING if GPU else CPU_TRAINING)
def test_training(race, job, precision):
    ours, theirs = job.encoder.twins()
    inputs = job.encoder.inputs(job.sizes)
    direction = torch.randn_like(first_tensor(ours(*inputs)))

    def backward(forward):
        torch.clear_autocast_cache()  # A real step leaves autocast, and so casts its weights anew.
        with torch.enable_grad():
            output = first_tensor(forward(*inputs))
            loss = (output * direction).sum()
        with torch.autocast(DEVICE.type, enabled=False):
            loss.backward()
        return output.detach()

    def step(model, forward=None):
        def call():
            output = backward(forward or model)
            model.zero_grad()
            return output

        return call

    # No two contenders draw the same masks, so models with dropout are compared in eval mode.
    repeatable = isinstance(job.encoder, Ecapa | Conv)
    check_agreement(*(backward(model.train(repeatable)) for model in (ours, theirs)), precision)
    names = [name for name, weight in theirs.named_parameters() if weight.grad is not None]
    gradients = (torch.cat([m.get_parameter(name).grad.flatten() for name in names]) for m in (ours, theirs))
    error = relative_error(*gradients)
    assert error <= _GRADIENTS[precision], f"gradients differ by {error:.1e}"
    for model in ours, theirs:
        model.train().zero_grad()
    race(
        step(ours),
        step(theirs),
        compare=repeatable,
        compiles=lambda compile_: step(theirs, compile_(theirs)),
        trained=(ours, theirs),
        flops=(2 if isinstance(job.encoder, Conv) else 3) * job.flops,
        rounds=None if GPU else 5,
        extra={"gradient error": error},
    )
