"""Kernels under eager autograd. This skips `torch.library`, whose wrappers cost more than a small kernel."""

from typing import Any

import torch
from torch import Tensor

from fastenc.ops.fused import Fused, wanted_of
from fastenc.ops.nested import mapped, tensors_in

_SAVED = object()


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Fused, args: tuple[Any, ...], *_: Tensor) -> Any:
        kept = op.keep(args)
        result = op.forward(args, kept)
        ctx.op, ctx.wanted = op, wanted_of(args)
        saved = op.saved(args, ctx.wanted, result, kept)
        # Only tensors that go through here are checked for changes, offloaded or checkpointed.
        ctx.save_for_backward(*tensors_in(saved))
        ctx.saved = mapped(saved, lambda leaf: _SAVED if isinstance(leaf, Tensor) else leaf)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.op.refuse_double_backward()
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        tensors = iter(ctx.saved_tensors)
        saved = mapped(ctx.saved, lambda leaf: next(tensors) if leaf is _SAVED else leaf)
        return None, None, *ctx.op.backward(grads, ctx.wanted, saved)


def differentiably(op: Fused, args: tuple[Any, ...]) -> Any:
    return _Kernel.apply(op, args, *[tensor for tensor in tensors_in(args) if tensor.requires_grad])
