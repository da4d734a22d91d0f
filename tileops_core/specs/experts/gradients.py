"""The backward pass of `moe`. It repeats the first product, so that only the inputs are kept."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.spec import Backward, Run
from tileops_core.specs.experts.gate import Gate
from tileops_core.specs.experts.stacks import Stack, stacks_of

_MOST_EXPANDED = 1 << 29
"""How many quantised weights are expanded at a time."""


def ids_among(ids: Tensor, start: int, count: int) -> Tensor:
    """As `count` experts from `start` on would number them. The others are skipped."""
    return (ids - start).clamp(-1, count)


def gradients(backward: Backward, expand: Callable[[Stack], Tensor]) -> Mapping[str, Tensor]:
    """`expand` gives a stack's dense matrices. Training has many rows, so that costs little."""
    given, stacks = backward.arguments, stacks_of(backward.arguments)
    experts, size = len(stacks[0].matrices), sum(stack.n * stack.k for stack in stacks)
    step = max(_MOST_EXPANDED // max(size, 1), 1)

    def among(ids: Tensor, some: tuple[Stack, ...]) -> Mapping[str, Tensor]:
        return _dense_gradients(backward, ids, *(x._replace(matrices=expand(x)) for x in some))

    if stacks[0].scales is None or experts <= step:
        return among(given["ids"], stacks)
    sums: dict[str, Any] = {"x": 0, "weights": 0}
    biases = defaultdict(list)
    for start in range(0, experts, step):
        ids = ids_among(given["ids"], start, min(step, experts - start))
        some = tuple(stack.some(slice(start, start + step)) for stack in stacks)
        for name, found in among(ids, some).items():
            if name in sums:
                sums[name] = sums[name] + found.float()
            else:
                biases[name].append(found)
    totals = {name: sums[name].to(given[name].dtype) for name in sums.keys() & backward.needed}
    return totals | {name: torch.cat(parts) for name, parts in biases.items()}


def _dense_gradients(
    backward: Backward, ids: Tensor, first: Stack, second: Stack
) -> Mapping[str, Tensor]:
    run, needed, given = backward.run, backward.needed, backward.arguments
    routing, weights = {"ids": ids, "experts": first.matrices.shape[0]}, given["weights"]
    rows, places, offsets = run("moe_dispatch", x=given["x"], **routing)
    grad = run("moe_dispatch", x=backward.grads[0], **routing)[0]
    dgate_up, weighted, dweights = run(
        "moe_gate_backward",
        grad=run("grouped_gemm", a=grad, b=second.matrices.mT, offsets=offsets)[0],
        gate_up=run("grouped_gemm", a=rows, b=first.matrices, offsets=offsets)[0],
        places=places,
        offsets=offsets,
        weights=weights,
        bias=first.bias,
        **Gate.of(given)._asdict(),
    )
    found = {"weights": dweights}
    for name, left, right in (("w_down", grad, weighted), ("w_gate_up", dgate_up, rows)):
        if name in needed:
            (found[name],) = run("grouped_gemm_backward", grad=left, a=right, offsets=offsets)
    if "x" in needed:
        (drows,) = run("grouped_gemm", a=dgate_up, b=first.matrices.mT, offsets=offsets)
        (found["x"],) = run("moe_combine", rows=drows, places=places, offsets=offsets)

    # A bias is one more column of its matrix, whose input is 1, or the pair's routing weight.
    if "gate_up_bias" in needed:
        found["gate_up_bias"] = _summed(run, dgate_up, rows.new_ones(rows.shape[0], 1), offsets)
    if "down_bias" in needed:
        each = {**routing, "x": weights.reshape(-1, 1).to(rows.dtype), "ids": ids.reshape(-1, 1)}
        found["down_bias"] = _summed(run, grad, run("moe_dispatch", **each)[0], offsets)
    if second.bias is not None and "weights" in needed:
        (felt,) = run("grouped_gemm", a=grad, b=second.bias[:, None], offsets=offsets)
        (felt,) = run("moe_combine", rows=felt, places=places.view(-1, 1), offsets=offsets)
        (found["weights"],) = run("add", a=dweights, b=felt.view(ids.shape).to(weights.dtype))
    return found


def _summed(run: Run, rows: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    """Each expert's rows, times a column of factors."""
    return run("grouped_gemm_backward", grad=rows, a=factors, offsets=offsets)[0][..., 0]
