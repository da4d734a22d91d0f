"""Cases and workloads for `rope`. Each new head size or number of pairs costs a compile."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    Workload,
    amid_poison,
    compiled_peer,
    every_other,
    heads_first,
    misaligned,
    viewed,
)

_TRAINING = Check.VALUES | Check.GRADIENTS
_TABLES = ("cos", "sin")


def rotation(
    shape: tuple[int, ...], table: tuple[int, ...], narrow: bool = False, **options: bool
) -> Arguments:
    """With float32 tables, or `narrow` ones in `x`'s dtype."""

    def arguments(make: Inputs) -> dict[str, Any]:
        angles = make.randn(*table, dtype=torch.float32) * 3
        cos, sin = (t.to(make.dtype) if narrow else t for t in (angles.cos(), angles.sin()))
        return {"x": make.randn(*shape), "cos": cos, "sin": sin, **options}

    return arguments


def _huge(make: Inputs) -> dict[str, Any]:
    return rotation((2**19 + 9, 32, 128), (2**19 + 9, 64))(make)


def rope_cases() -> Iterator[Case]:
    shape = (2, 7, 3, 128)
    small = rotation(shape, (2, 7, 64))
    yield Case("basic", "halves", small, _TRAINING | Check.REPEATABILITY | Check.CONFIGS)
    yield Case("basic", "interleaved", rotation(shape, (7, 64), interleaved=True), _TRAINING)
    yield Case("basic", "inverse", rotation(shape, (7, 64), inverse=True), _TRAINING)
    yield Case("basic", "narrow_tables", rotation(shape, (7, 64), narrow=True), _TRAINING, HALVES)
    for x, table in (
        (shape, (1, 7, 64)),
        (shape, (2, 1, 64)),
        (shape, (64,)),
        ((37, 9, 128), (37, 64)),
        ((1, 71, 128), (1, 64)),
        ((3, 128), (64,)),
        ((2, 3, 4, 2, 128), (3, 1, 64)),
    ):
        name = "_by_".join("x".join(map(str, sizes)) for sizes in (x, table))
        yield Case("ragged", name, rotation(x, table), _TRAINING)
    kept = [Known("out", lambda given: given["x"][..., 48:], (..., slice(48, None)))]
    yield Case("ragged", "48_of_80", rotation((9, 3, 80), (9, 24)), _TRAINING, known=kept)
    odd = rotation((9, 3, 13), (9, 5), interleaved=True)
    yield Case("ragged", "10_of_13", odd, _TRAINING, (torch.float32,))
    yield Case("ragged", "20_of_80", rotation((9, 3, 80), (9, 10)))
    many = rotation((3, 7857, 5, 128), (7857, 64))
    yield Case("ragged", "23571_tokens", many, _TRAINING, hardware=True)
    yield Case("empty", "no_tokens", rotation((2, 0, 3, 128), (0, 64)), _TRAINING)
    yield Case("empty", "no_pairs", rotation(shape, (7, 0)))

    for view in (heads_first, amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "x", *_TABLES), _TRAINING)
    yield Case("views", "cos_unlike_sin", viewed(small, amid_poison, "sin"))
    fused = viewed(rotation((2, 7, 8, 128), (7, 64)), lambda qkv: qkv[:, :, 4:6], "x")
    yield Case("views", "fused_projection", fused, _TRAINING)
    yield Case("huge", "tokens", _huge, batched=("x", *_TABLES))

    later = [rotation((4, length, 5, 128), (4, length, 64)) for length in (9, 17)]
    yield Case("basic", "sizes", small, Check.TRACING, then=later)
    yield Case("basic", "replay", small, Check.STREAMS, then=[small])
    sweep = [rotation((1 + n % 3, n, 1 + n % 5, 128), (n, 64)) for n in (1, 2, 17, 64, 129)]
    yield Case("basic", "sweep", small, Check.COMPILE_STORM, then=sweep)


def rope_table_backward_cases() -> Iterator[Case]:
    """What the forward's gradient checks leave out."""

    def sizes(*shape: int) -> Arguments:
        return lambda make: {"grad": make.randn(*shape), "x": make.randn(*shape), "pairs": 64}

    def huge(make: Inputs) -> dict[str, Any]:
        x = _huge(make)["x"]  # Shifted by a token, it serves as the gradient too.
        return {"grad": x[1:], "x": x[:-1], "pairs": 64}

    small = sizes(2, 7, 3, 128)
    for view in (heads_first, amid_poison, misaligned):
        yield Case("views", view.__name__, viewed(small, view, "grad"))
    later = [sizes(4, 9, 5, 128)]
    yield Case("basic", "sizes", small, Check.TRACING | Check.COMPILE_STORM, then=later)
    yield Case("basic", "replay", small, Check.STREAMS | Check.CONFIGS, then=[small])
    yield Case("huge", "tokens", huge, batched=("grad", "x"))


def rope_workloads() -> Iterator[Workload]:
    peers = {"torch.compile": compiled_peer(_torch_rope)}
    prefill = rotation((4, 4096, 32, 128), (4096, 64))
    yield Workload("4x4096 32 D128", prefill, peers, floor=0.95)
    decode = rotation((4, 1, 32, 128), (4, 1, 64))
    yield Workload("host", decode, {"PyTorch": _torch_rope}, host=True)


def _torch_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[..., None, :], sin[..., None, :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
