"""The cases and workloads that every op on rows has, whatever its formula."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Inputs,
    Workload,
    amid_poison,
    backward_only,
    compiled_peer,
    every_other,
    first_repeated,
    misaligned,
    viewed,
)

TRAINING = Check.VALUES | Check.GRADIENTS
Sizes = Callable[..., Arguments]
"""Takes the shape of an op's rows, and gives a call on them."""
HUGE = (2**19 + 9, 4096)


def row_cases(sizes: Sizes, *names: str) -> Iterator[Case]:
    """Sizes, views of the named tensors, and tracing. Each new width costs a compile."""
    small = sizes(33, 128)
    yield Case("basic", "33x128", small, TRAINING | Check.REPEATABILITY, HALVES)
    yield Case("basic", "vector", sizes(128), TRAINING)
    yield Case("ragged", "37x111", sizes(37, 111), TRAINING, (torch.bfloat16, torch.float32))
    yield Case("ragged", "301x128", sizes(301, 128), TRAINING)
    yield Case("ragged", "9x70001", sizes(9, 70001), TRAINING)
    yield Case("ragged", "5x4096", sizes(5, 4096), TRAINING | Check.CONFIGS)
    for shape in ((4099, 4096), (70001, 128), (133, 262144)):
        checks = TRAINING | Check.REPEATABILITY
        yield Case("ragged", f"{shape[0]}x{shape[1]}", sizes(*shape), checks, hardware=True)

    for view in (amid_poison, misaligned, every_other, first_repeated):
        yield Case("views", view.__name__, viewed(small, view, *names), TRAINING)
    transposed = viewed(small, lambda x: x.mT.contiguous().mT, names[0])
    yield Case("views", "transposed", transposed, TRAINING)
    yield Case("poison", "around_5x111", viewed(sizes(5, 111), amid_poison, *names), TRAINING)

    later = [sizes(rows, 128) for rows in (196, 257)]
    yield Case("basic", "sizes", small, Check.TRACING, then=later)
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [sizes(rows, 128) for rows in (2, 3, 17, 64, 135, 300)]
    yield Case("basic", "sweep", sizes(1, 128), Check.COMPILE_STORM, then=sweep)


def backward_cases(
    cases: Iterable[Case], after: Callable[[Inputs, dict[str, Any]], dict[str, Any]]
) -> Iterator[Case]:
    """What the forward's gradient checks leave out. `after` gives a call's backward call."""

    def backward(forward: Arguments) -> Arguments:
        return lambda make: after(make, forward(make))

    cases = list(cases)
    first = replace(cases[0], arguments=backward(cases[0].arguments), checks=Check.VALUES)
    yield first
    yield from backward_only(cases, backward)
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", f"{view.__name__}_grad", viewed(first.arguments, view, "grad"))


def both_passes(name: str, arguments: Arguments, peer: Callable[..., Any]) -> Iterator[Workload]:
    """A call and its backward, each held to the speed of `peer` under torch.compile."""
    peers = {"PyTorch": peer, "torch.compile": compiled_peer(peer)}
    yield Workload(name, arguments, peers, 0.95)
    yield Workload(f"backward {name}", arguments, peers, 0.95, backward=True)
