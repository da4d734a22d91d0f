"""`out=`: put an op's first output in a tensor of the caller's."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tileops_core.checks import check_dtype, check_shape
from tileops_core.dispatch import Operator
from tileops_core.spec import Options, Output, Tensors
from tileops_core.torch_private import is_alias_of


def into(out: Tensor, op: Operator, tensors: Tensors, options: Options) -> tuple[Tensor, ...]:
    """The kernel writes a contiguous `out` itself. Any other, or one in a trace, gets a copy."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a torch.Tensor, got {type(out).__name__}")
    given = [(n, t) for n, t in zip(op.spec.tensor_names, tensors) if isinstance(t, Tensor)]  # noqa: B905
    if torch.is_grad_enabled():
        for name, tensor in (*given, ("out", out)):
            if tensor.requires_grad:
                raise ValueError(
                    f"out= gives no gradients, and {name} needs one; leave it out, or call "
                    f"{op.spec.name} under torch.no_grad()"
                )
    plan = None if is_compiling() or type(out) is not Tensor else op.plain_plan(tensors, options)
    if not is_compiling() and type(out) is Tensor:
        for name, tensor in given:
            if is_alias_of(out, tensor) and _overlap(out, tensor):
                raise ValueError(f"out overlaps {name}, which would be overwritten as it is read")
    if plan is not None and out.device == given[0][1].device and plan.takes_as_first_output(out):
        torch.autograd.graph.increment_version(out)
        return plan.run(tensors, (out, *plan.allocate_outputs(skip=1)))
    if not is_compiling():
        _check(out, op.spec.validate(op.autocast(tensors), options)[0], given[0])
    result, *others = op(tensors, options)
    _check(out, result, given[0])
    return out.copy_(result), *others


def _check(out: Tensor, result: Tensor | Output, first: tuple[str, Tensor]) -> None:
    check_dtype("out", out, (result.dtype,))
    check_shape("out", out, tuple(result.shape), "the result's")
    if out.device != first[1].device:
        raise ValueError(f"out is on {out.device} and {first[0]} is on {first[1].device}")
    if any(step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out must not be an expanded view, got strides {out.stride()}")


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Of two views of one storage. Different columns of the same rows do not overlap."""
    if 0 in (a.numel(), b.numel()):
        return False
    gap = b.storage_offset() * b.itemsize - a.storage_offset() * a.itemsize
    if gap >= _extent(a) or -gap >= _extent(b):
        return False
    periods = (step * a.itemsize for step in a.stride() if step)
    return not any(_extent(a, p) <= gap % p <= p - _extent(b, p) for p in periods)


def _extent(tensor: Tensor, period: int | None = None) -> int:
    """The bytes from its first element to its last, leaving out steps of whole periods."""
    steps = [step * tensor.itemsize for step in tensor.stride()]
    inner = zip(tensor.shape, steps, strict=True)
    return tensor.itemsize + sum((n - 1) * s for n, s in inner if period is None or s % period)
