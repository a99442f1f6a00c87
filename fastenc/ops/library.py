"""Kernels as `torch.ops.fastenc.NAME` and `NAME_backward`, which is how `torch.compile` sees them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastenc.ops.fused import fused, pairs, wanted_of
from fastenc.ops.nested import flatten, unflatten

_FLAT = "Tensor[] tensors, SymInt[] sizes, float[] numbers, str structure"
registered: set[str] = set()


def _listed(result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [part.contiguous() for part in (result if isinstance(result, tuple) else (result,))]


def _unlisted(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def declare(reference: Callable[..., Any], results: Callable[..., Any]) -> None:
    """Register an op that changes none of its arguments.

    `results` names some of them, and returns empty tensors like the op's results, without branching on a length.
    """
    name = reference.__name__

    def forward(*flat: Any) -> tuple[list[Tensor], list[Tensor]]:
        args, op = unflatten(*flat[:4]), fused(name)
        kept = op.keep(args) if flat[4] else None
        return _listed(op.forward(args, kept)), list(kept or ())

    def forward_shapes(*flat: Any) -> tuple[list[Tensor], list[Tensor]]:
        args, op = unflatten(*flat[:4]), fused(name)
        return _listed(op.given(results, args)), list(op.keep(args) if flat[4] else ())

    def backward(*flat: Any) -> list[Tensor]:
        grads, wanted, saved = unflatten(*flat)
        gradients = zip(fused(name).backward(grads, wanted, saved), pairs(wanted, None), strict=True)
        # An op's outputs may share memory neither with its inputs nor with each other.
        taken, results = {id(tensor.untyped_storage()) for tensor in flat[0]}, []
        for gradient, (want, _) in gradients:
            shared = id(gradient.untyped_storage()) in taken or gradient.storage_offset() > 0
            results.append(gradient.to(want.dtype, copy=bool(shared)).contiguous())
            taken.add(id(results[-1].untyped_storage()))
        return results

    def backward_shapes(*flat: Any) -> list[Tensor]:
        wanted = unflatten(*flat)[1]
        return [flat[0][0].new_empty(want.shape, dtype=want.dtype) for want, _ in pairs(wanted, None)]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[list[Tensor], list[Tensor]]) -> None:
        args, (results, kept) = unflatten(*inputs[:4]), output
        ctx.wanted, ctx.needs = wanted_of(args), [tensor.requires_grad for tensor in inputs[0]]
        tensors, *ctx.saved = flatten(fused(name).saved(args, ctx.wanted, _unlisted(results), tuple(kept)))
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: list[Tensor], _: Any) -> tuple[Any, ...]:
        fused(name).refuse_double_backward()
        saved = unflatten(ctx.saved_tensors, *ctx.saved)
        gradients = iter(backward_op(*flatten((tuple(grads), ctx.wanted, saved))))
        # PyTorch takes an empty list for a list of tensors, and wants its structure back.
        others: list[Any] = [[] if part == [] else None for part in ctx.needs_input_grad[1:]]
        return [next(gradients) if needed else None for needed in ctx.needs], *others

    def define(name: str, run: Callable[..., Any], shapes: Callable[..., Any], schema: str) -> Any:
        op = torch.library.custom_op(f"fastenc::{name}", run, mutates_args=(), schema=schema)
        op.register_fake(shapes)
        return op

    backward_op = define(f"{name}_backward", backward, backward_shapes, f"({_FLAT}) -> Tensor[]")
    forward_op = define(name, forward, forward_shapes, f"({_FLAT}, bool keeping) -> (Tensor[], Tensor[])")
    forward_op.register_autograd(differentiate, setup_context=save)
    registered.add(name)


def traceably(name: str, args: tuple[Any, ...], keeping: bool) -> Any:
    return _unlisted(getattr(torch.ops.fastenc, name)(*flatten(args), keeping)[0])
