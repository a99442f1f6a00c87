"""Count what a call would launch on a GPU. On the meta device nothing is computed, and nothing can be read."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastenc
from fastenc.kernels.runtime import stand_in
from tests.support.compiler import TARGETS

_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


class _Counter(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        on_device = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(result))
        if on_device and not op.is_view and name not in _FREE:
            self.names.append(name)
        return result


@contextmanager
def launches():
    """Yield the names of the kernels, library calls and copies that run on meta tensors."""
    names = []
    gpu = stand_in(TARGETS["sm_90"], lambda kernel, *_: names.append(kernel.__name__))
    with gpu, fastenc.options(backend="triton"), torch.no_grad(), _Counter(names):
        yield names
