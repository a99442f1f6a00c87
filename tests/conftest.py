import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import fastenc
from fastenc.testing.contract import tf32
from fastenc.testing.interpreter import interpreting, poisoned

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that tests start.

CUDA = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def _strict_and_seeded():
    torch.manual_seed(0)
    with tf32(convolutions=False, matmuls=False):
        yield


@contextmanager
def _inference(backend, place):
    strict = nullcontext if backend == "reference" else poisoned if CUDA else interpreting
    with strict(), fastenc.options(backend=backend), torch.no_grad():
        yield torch.device(place)


_KERNELS = "triton", "cuda" if CUDA else "cpu"
_REFERENCES = [("reference", place) for place in ["cpu", *["cuda"] * CUDA]]


@pytest.fixture
def fused():
    """The device on which kernels run: the GPU, or the CPU under the interpreter. Nothing may fall back."""
    with _inference(*_KERNELS) as place:
        yield place


@pytest.fixture(params=[*_REFERENCES, _KERNELS], ids="-".join)
def device(request):
    """Inference on each backend in turn."""
    with _inference(*request.param) as place:
        yield place


@pytest.fixture(params=["cpu", *["cuda"] * CUDA])
def trainable(request):
    """Each device, with the default backend and gradients on."""
    return torch.device(request.param)
