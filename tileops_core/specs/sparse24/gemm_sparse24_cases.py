"""Cases and workloads for `gemm_sparse24`."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Excerpt,
    Inputs,
    Known,
    Workload,
    amid_poison,
    column_major,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.matmul.sweeps import row_sweeps
from tileops_core.specs.sparse24.packing import compress, expand

_MATRICES = ("a", "values", "positions")


def sizes(m: int, n: int, k: int, *, batch: tuple[int, ...] = (), bias: bool = False) -> Arguments:
    """A random weight, pruned to the two largest of every four."""

    def arguments(make: Inputs) -> dict[str, Any]:
        groups = make.randn(n, k // 4, 4) * max(k, 1) ** -0.5
        smallest = groups.abs().topk(2, largest=False).indices
        values, positions = compress(groups.scatter(2, smallest, 0).flatten(1))
        return {
            "a": make.randn(*batch, m, k),
            "values": values,
            "positions": positions,
            "bias": make.randn(n) if bias else None,
        }

    return arguments


def gemm_sparse24_cases() -> Iterator[Case]:
    for group in (_small, _patterns, _views, _large, _sequences):
        yield from group()


def _small() -> Iterator[Case]:
    for m in (264, 4):
        yield Case("basic", f"{m}x128x256", sizes(m, 128, 256), dtypes=HALVES)
        yield Case("ragged", f"{m}x264x592", sizes(m, 264, 592), Check.CONFIGS)
    yield Case("basic", "bias", sizes(132, 264, 80, batch=(2,), bias=True))
    yield Case("basic", "decode_batch", sizes(1, 136, 256, batch=(5,)))
    yield Case("ragged", "bias_259x111x52", sizes(259, 111, 52, bias=True))
    for m in (3, 130):  # A kernel that splits K must add the bias once.
        yield Case("ragged", f"bias_{m}x72x4112", sizes(m, 72, 4112, bias=True))
    for m, n, k in (
        (1, 1, 4),
        (1, 111, 52),
        (7, 17, 1004),
        (16, 200, 328),
        (17, 136, 72),
        (63, 1, 200),
        (65, 72, 4),
        (129, 257, 64),
        (513, 264, 208),
    ):
        yield Case("ragged", f"{m}x{n}x{k}", sizes(m, n, k))

    yield Case("empty", "no_rows", sizes(0, 16, 32, bias=True))
    yield Case("empty", "no_columns", sizes(8, 0, 32))
    yield Case("empty", "no_depth", sizes(8, 16, 0), known=[Known("out", 0.0)])
    just_bias = [Known("out", lambda arguments: arguments["bias"])]
    yield Case("empty", "no_depth_bias", sizes(8, 16, 0, bias=True), known=just_bias)


def _every_pattern(n: int, k: int) -> Tensor:
    """Whole numbers under all eleven masks of up to two in four, in an order that differs from
    row to row."""
    masks = torch.tensor([mask for mask in product((0, 1), repeat=4) if sum(mask) <= 2])
    generator = torch.Generator().manual_seed(0)
    chosen = masks[torch.randint(len(masks), (n, k // 4), generator=generator)]
    return chosen.flatten(1) * torch.randint(1, 100, (n, k), generator=generator)


def _patterns() -> Iterator[Case]:
    # Rows of the identity pick out the weight's columns, which are known without `expand`.
    n, k = 136, 272

    def picking(rows: slice) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            values, positions = compress(_every_pattern(n, k).to(make.device, make.dtype))
            identity = torch.eye(k, dtype=make.dtype, device=make.device)
            return {"a": identity[rows], "values": values, "positions": positions}

        return arguments

    def picked(rows: slice) -> Known:
        return Known("out", lambda arguments: _every_pattern(n, k).T[rows])

    for name, rows in (("all_columns", slice(None)), ("few_columns", slice(0, k, 17))):
        yield Case("basic", f"every_pattern_{name}", picking(rows), known=[picked(rows)])


def _views() -> Iterator[Case]:
    for m in (3, 264):
        for view in (amid_poison, misaligned, every_other, column_major):
            arguments = viewed(sizes(m, 72, 80), view, *_MATRICES)
            yield Case("views", f"{view.__name__}_{m}_rows", arguments)
        # Rows whose last 16 bytes are partly another tensor's.
        yield Case("poison", f"past_k_{m}_rows", viewed(sizes(m, 72, 52), amid_poison, *_MATRICES))
    for view in (amid_poison, misaligned, every_other):
        arguments = viewed(sizes(264, 72, 48, bias=True), view, "bias")
        yield Case("views", f"{view.__name__}_bias", arguments)
    last_token = viewed(sizes(7, 72, 80, batch=(3,)), lambda a: a[:, -1:], "a")
    yield Case("views", "last_token", last_token)


def _large() -> Iterator[Case]:
    for m, n, k in ((7857, 2048, 1024), (7857, 111, 52), (2049, 4104, 4112), (1, 50257, 768)):
        yield Case("ragged", f"{m}x{n}x{k}", sizes(m, n, k), hardware=True)
    repeated = Check.VALUES | Check.REPEATABILITY
    for m, n, k in ((16, 14336, 4096), (128, 1024, 16384), (4096, 4096, 512)):
        yield Case("basic", f"{m}x{n}x{k}", sizes(m, n, k), repeated, hardware=True)
    layer = sizes(1500, 3080, 2048, batch=(2,), bias=True)
    yield Case("basic", "layer", layer, repeated, hardware=True)
    yield Case("ragged", "many_tiles", sizes(2900, 3208, 592), Check.CONFIGS, HALVES, hardware=True)
    # K is split, and the launch that adds up the slices has an odd number of rows.
    yield Case("ragged", "configs_long_k", sizes(265, 264, 4096), Check.CONFIGS, hardware=True)

    yield Case("huge", "a", sizes(2**19 + 9, 64, 4096), batched=("a",))
    yield Case("huge", "out", sizes(2**19 + 9, 4096, 64), batched=("a",))

    def tall(m: int) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            small, copies = sizes(m, 1024, 8192)(make), 513
            values, positions = make.randn(1024 * copies, 4096), small["positions"]
            return {**small, "values": values, "positions": positions.repeat(copies, 1)}

        return arguments

    def last_rows(arguments: dict[str, Any]) -> list[Excerpt]:
        cut = {"values": arguments["values"][-32:], "positions": arguments["positions"][-2:]}
        return [Excerpt({**arguments, **cut}, {"out": (..., slice(-32, None))})]

    for m in (2, 130):
        yield Case("huge", f"weight_{m}_rows", tall(m), excerpts=last_rows)


def _sequences() -> Iterator[Case]:
    yield Case("basic", "split_k", sizes(3, 72, 4112), Check.REPEATABILITY)
    layer = [sizes(m, 264, 80, batch=(2,), bias=True) for m in (128, 196, 257)]
    yield Case("basic", "layer_sizes", layer[0], Check.TRACING, then=layer[1:])
    for m in (3, 264):
        replayed = sizes(m, 72, 4112)
        yield Case("basic", f"replay_{m}_rows", replayed, Check.STREAMS, then=[replayed] * 2)

    yield from row_sweeps(sizes, 64, 64)


def gemm_sparse24_workloads() -> Iterator[Workload]:
    def dense(arguments: dict[str, Any]) -> dict[str, Any]:
        return {"a": arguments["a"], "b": expand(arguments["values"], arguments["positions"])}

    peers = {"dense cuBLAS": lambda a, b: a @ b.T}
    for m, n, k, floor in (
        (8192, 8192, 8192, 1.15),
        (4096, 14336, 4096, None),
        (16, 14336, 4096, None),
    ):
        yield Workload(f"{m}x{n}x{k}", sizes(m, n, k), peers, floor, for_peers=dense)
