"""What the dense and the packed attention specs share: gradients, and the cost of a call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.checks import FP8
from tileops_core.spec import HEAD, Backward, Labels, Spec, total_bytes
from tileops_core.specs.attention.formula import reach
from tileops_core.specs.attention.rules import SCALES, wide_heads

GRADIENTS = ("dq", "dk", "dv", "dsinks")


class Extent(NamedTuple):
    """The numbers of queries and of keys that one sequence owns."""

    queries: int
    keys: int


class AttentionSpec(Spec):
    outputs = ("out", "lse")
    autocast = ("q", "k", "v")
    saves_outputs = True
    backward_cost = 2.5

    extents: Callable[..., Sequence[Extent]]
    """Each sequence's size. Where the lengths have no values, the shapes stand in."""

    def added_form(self, tensors: Mapping[str, Any]) -> str | None:
        if tensors["k"].dtype == FP8:
            return "FP8"
        odd = any(tensors[name].shape[-1] % 8 for name in "qv")
        return "a head size that is no multiple of 8" if odd else wide_heads(tensors)

    def without_gradient(self, arguments: Mapping[str, Any]) -> str | None:
        if arguments.get("block_table") is not None:
            return f"{self.name} with a block_table"
        if arguments["k"].dtype == FP8:
            return f"{self.name} in FP8"
        if (bias := arguments.get("bias")) is not None and bias.requires_grad:
            return f"{self.name} with a bias that needs a gradient"
        return None

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        return dict(zip(("q", "k", "v", "sinks"), run_backward(self, backward), strict=True))

    def flops(self, **arguments: Any) -> int:
        """Counts the mask's area, so a causal square is half of a full one."""
        q, v, causal, window = (arguments[name] for name in ("q", "v", "causal", "window"))
        twice_area = 0
        for extent in self.extents(**arguments):
            left, right = reach(causal, window, sum(extent))
            twice_area += _twice_area_up_to(right, extent) - _twice_area_up_to(-left - 1, extent)
        return int(q.shape[-2] * twice_area * (q.shape[-1] + v.shape[-1]))

    def input_bytes(self, **arguments: Any) -> int:
        """Leaves out padding, unowned keys and those behind every query's window."""
        queries = keys = 0
        for extent in self.extents(**arguments):
            left, _ = reach(False, arguments["window"], sum(extent))
            queries += extent.queries
            keys += min(extent.keys, extent.queries + left) if extent.queries else 0
        rows = {"q": queries, "k": keys, "v": keys}
        whole = total_bytes(*(arguments[name] for name in self.tensor_names if name not in rows))
        row_bytes = {n: arguments[n].shape[-2:].numel() * arguments[n].element_size() for n in rows}
        return whole + sum(count * row_bytes[name] for name, count in rows.items())


def scale_labels(batch: str | None) -> Labels:
    return dict.fromkeys(SCALES, (batch, HEAD))


def run_backward(forward: Spec, backward: Backward) -> tuple[Tensor, ...]:
    """For a spec that gives `out` and `lse`, either of which may be unused."""
    grad, grad_lse = backward.grads
    return backward.run(
        f"{forward.name}_backward",
        grad=torch.zeros_like(backward.outputs["out"]) if grad is None else grad,
        grad_lse=grad_lse,
        **backward.outputs,
        **backward.arguments,
    )


def _twice_area_up_to(ahead: int, extent: Extent) -> int:
    """Of the part of a sequence's scores that lies at most that far ahead of the diagonal."""

    def square(side: int) -> int:
        return max(side, 0) ** 2

    queries, keys = extent
    low, high = keys - queries + ahead, keys + ahead
    return square(high) - square(low) - square(high - keys) + square(low - keys)


def clamped(lengths: Tensor | None, default: Sequence[int], limit: int) -> list[int]:
    """The lengths as Python ints, or the default if there are none to read."""
    if lengths is None or lengths.is_meta:
        return list(default)
    return [min(max(length, 0), limit) for length in lengths.tolist()]


def capacity(k: Tensor, block_table: Tensor | None) -> int:
    """The most keys that one sequence can have."""
    return k.shape[-3] * (1 if block_table is None else block_table.shape[1])
