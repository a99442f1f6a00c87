"""Run by torchrun: each rank checks that DistributedDataParallel gives what one process gives for all batches."""

import copy
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastenc
from fastenc.testing.contract import tf32
from fastenc.testing.interpreter import interpreting
from tests.support.encoders import KINDS, inputs, trainees
from tests.support.models import Ecapa
from tests.support.training import assert_same_step, loss_of, output

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
LONG, SHORT = [47, 30, 35], [26, 30, 28]  # For the Transformer: cut into blocks, and not.


def gradients(model):
    return {f"d {name}": p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


def check(kind, backend):
    torch.manual_seed(0)
    alone, items = trainees(kind, DEVICE)[0], 3 if kind is Ecapa else 1
    batches = [inputs(kind, counts[:items], DEVICE) for counts in (LONG, SHORT)]
    shared = DistributedDataParallel(copy.deepcopy(alone))
    with fastenc.options(backend="reference"):
        for batch in batches:
            loss_of(output(alone, *batch)).backward()
    # The ranks swap batches. A second step is also where a parameter that one path skipped would be noticed.
    with (
        interpreting() if backend == "triton" and not CUDA else nullcontext(),
        fastenc.options(backend=backend),
    ):
        for turn in range(2):
            loss_of(output(shared, *batches[(dist.get_rank() + turn) % 2])).backward()
    assert_same_step(gradients(shared.module), gradients(alone))


def check_synchronised_batch_norm():
    torch.manual_seed(0)
    alone, (x, lengths) = trainees(Ecapa, DEVICE)[0], inputs(Ecapa, LONG + SHORT, DEVICE)
    shared = DistributedDataParallel(torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)))
    mine = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
    alone(x, lengths).sin().sum().backward()
    (2 * shared(x[mine], lengths[mine]).sin().sum()).backward()
    assert_same_step(
        *(gradients(m) | {n: b.cpu().float() for n, b in m.named_buffers()} for m in (shared.module, alone))
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tf32(convolutions=False, matmuls=False):
        for kind in KINDS:
            for backend in "reference", "triton":
                check(kind, backend)
                print(f"agrees: {kind.__name__} {backend}", flush=True)
        if CUDA:  # PyTorch has no SyncBatchNorm for the CPU.
            check_synchronised_batch_norm()
    dist.destroy_process_group()
