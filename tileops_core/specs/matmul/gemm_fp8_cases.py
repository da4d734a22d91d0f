"""Cases and workloads for `gemm_fp8`.

Kernels choose their tiles by the rows of `a`: up to 16, up to 64, and more.
"""

from collections.abc import Callable, Iterator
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
    first_repeated,
    misaligned,
    viewed,
)
from tileops_core.checks import FP8

_FORMS = ("scalar", "rows", "blocks")


def _sizes(m: int, n: int, k: int, a_form: str = "blocks", b_form: str = "blocks") -> Arguments:
    def scales(make: Inputs, form: str, rows: int, block_rows: int) -> Tensor:
        """So unlike one another that a misplaced scale shows."""
        blocks = (-(-rows // block_rows), -(-k // 128))
        shape = {"scalar": (), "rows": (rows, 1), "blocks": blocks}[form]
        return make.randn(*shape, dtype=torch.float32).mul(0.5).exp() / 128

    def codes(make: Inputs, rows: int) -> Tensor:
        return make.randn(rows, k).mul_(96).clamp_(-448, 448).to(FP8)

    return lambda make: {
        "a": codes(make, m),
        "b": codes(make, n),
        "a_scale": scales(make, a_form, m, 1),
        "b_scale": scales(make, b_form, n, 128),
        "out_dtype": make.dtype if make.dtype in HALVES else torch.float32,
    }


def _with_codes(arguments: Arguments, view: Callable[[Tensor], Tensor]) -> Arguments:
    """The poison of a view of integers is -1, whose bits are a NaN in FP8."""
    return viewed(arguments, lambda codes: view(codes.view(torch.int8)).view(FP8), "a", "b")


def gemm_fp8_cases() -> Iterator[Case]:
    for group in (_forms, _ragged, _views, _large, _sequences):
        yield from group()


def _forms() -> Iterator[Case]:
    for forms in product(_FORMS, repeat=2):
        yield Case("basic", "_".join(forms), _sizes(136, 264, 272, *forms))
    for m, form in product((3, 40), _FORMS):
        yield Case("basic", f"{form}_{m}_rows", _sizes(m, 264, 400, form, form))
    yield Case("basic", "whole_tiles", _sizes(128, 256, 256), dtypes=HALVES)
    yield Case("basic", "float32_out", _sizes(136, 136, 272), dtypes=(torch.float32,))
    one = _sizes(136, 136, 272, "scalar", "scalar")
    shaped = viewed(viewed(one, torch.atleast_1d, "a_scale"), torch.atleast_2d, "b_scale")
    yield Case("basic", "scalars_with_dimensions", shaped)

    def ones(m: int, k: int) -> Arguments:
        sizes = _sizes(m, 136, k)

        def arguments(make: Inputs) -> dict[str, Any]:
            values = {"a": 1.0, "b": 1.0, "a_scale": 0.3, "b_scale": 1.7}
            given = sizes(make)
            return given | {name: torch.full_like(given[name], x) for name, x in values.items()}

        return arguments

    # Scales that are not powers of two, and sums that a 13-bit accumulator would stop adding to.
    yield Case("basic", "scales_0.3_and_1.7", ones(136, 272), known=[Known("out", 0.51 * 272)])
    long_sum = [Known("out", 0.51 * 32768)]
    yield Case("extreme", "long_sum", ones(136, 32768), known=long_sum, hardware=True)

    def silent(a: Tensor) -> Tensor:
        a.view(torch.int8)[1] = 0
        return a

    zero_token = viewed(_sizes(136, 72, 272), silent, "a")
    yield Case("extreme", "zero_token", zero_token, known=[Known("out", 0.0, 1)])
    apart = viewed(_sizes(136, 136, 400), lambda x: (x * 128) ** 16, "a_scale", "b_scale")
    yield Case("extreme", "scales_far_apart", apart)

    yield Case("empty", "no_rows", _sizes(0, 136, 272))
    yield Case("empty", "no_columns", _sizes(8, 0, 272))
    for form in _FORMS:
        yield Case(
            "empty", f"no_depth_{form}", _sizes(8, 136, 0, form, form), known=[Known("out", 0.0)]
        )


def _ragged() -> Iterator[Case]:
    for m, n, k in (
        (1, 1, 1),
        (1, 264, 1040),
        (7, 111, 1001),
        (16, 129, 129),
        (17, 72, 128),
        (64, 1, 200),
        (65, 392, 144),
        (259, 111, 50),
        (129, 257, 656),
    ):
        yield Case("ragged", f"{m}x{n}x{k}", _sizes(m, n, k))
    yield Case("ragged", "rows_131x111x250", _sizes(131, 111, 250, "rows", "rows"))
    for m in (3, 40, 136):
        yield Case("ragged", f"configs_{m}_rows", _sizes(m, 264, 656), Check.CONFIGS)
    # K is split, and the launch that adds up the slices has an odd number of rows.
    yield Case("ragged", "configs_long_k", _sizes(137, 264, 4096), Check.CONFIGS, hardware=True)


def _views() -> Iterator[Case]:
    def in_place(tensor: Tensor) -> Tensor:
        return amid_poison(tensor, 16)

    def past_k(tensor: Tensor) -> Tensor:
        """Aligned rows whose last 16 bytes are partly another tensor's."""
        tensor[:, 266:] = -1
        return tensor[:, :266]

    for m in (3, 136):
        sizes = _sizes(m, 136, 272)
        for view in (in_place, misaligned, every_other, column_major, first_repeated):
            both = viewed(_with_codes(sizes, view), view, "a_scale", "b_scale")
            yield Case("views", f"{view.__name__}_{m}_rows", both)
        yield Case("poison", f"past_k_{m}_rows", _with_codes(sizes, past_k))
    rows = viewed(_sizes(136, 136, 272, "rows", "rows"), amid_poison, "a_scale", "b_scale")
    yield Case("poison", "around_row_scales", rows)


def _large() -> Iterator[Case]:
    checks = Check.VALUES | Check.REPEATABILITY
    for m, n, k in ((1, 7168, 2048), (33, 2112, 7168), (7857, 576, 7168), (2049, 4104, 1040)):
        yield Case("ragged", f"{m}x{n}x{k}", _sizes(m, n, k), checks, hardware=True)
    for form in ("scalar", "rows"):
        layer = _sizes(1500, 2048, 16384, form, form)
        yield Case("basic", f"{form}_layer", layer, checks, hardware=True)

    def last_block(arguments: dict[str, Any]) -> Iterator[Excerpt]:
        cut = {"b": arguments["b"][-128:], "b_scale": arguments["b_scale"][-1:]}
        yield Excerpt(arguments | cut, {"out": (..., slice(-128, None))})

    yield Case("huge", "a", _sizes(2**19 + 9, 64, 4096), batched=("a", "a_scale"))
    yield Case("huge", "out", _sizes(2**19 + 9, 4096, 128), batched=("a", "a_scale"))
    yield Case("huge", "b", _sizes(2, 2**19 + 128, 4096), excerpts=last_block)


def _sequences() -> Iterator[Case]:
    yield Case("basic", "repeated", _sizes(3, 72, 2064), Check.REPEATABILITY)
    layer = [_sizes(m, 264, 272) for m in (128, 196, 257)]
    yield Case("basic", "sizes", layer[0], Check.TRACING, then=layer[1:])
    for m in (3, 136):
        replayed = _sizes(m, 136, 2064)
        yield Case("basic", f"replay_{m}_rows", replayed, Check.STREAMS, then=[replayed] * 2)
    sweep = [_sizes(m, 136, 256) for m in (*range(2, 10), *range(16, 301, 37))]
    yield Case("basic", "sweep", _sizes(1, 136, 256), Check.COMPILE_STORM, then=sweep)


def _cublas(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype
) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=out_dtype)


def timed_blocks(
    name: str,
    shape: tuple[int, int, int],
    floor: float | None,
    recorded: dict[str, dict[str, float]] | None = None,
) -> Workload:
    def rows_adjacent(arguments: dict[str, Any]) -> dict[str, Any]:
        """cuBLAS and DeepGEMM read the block scales of `a` in column-major order."""
        return arguments | {"a_scale": arguments["a_scale"].T.contiguous().T}

    peers = {"cuBLAS": _cublas}
    others: dict[str, Any] = {"recorded": recorded or {}, "for_peers": rows_adjacent}
    return Workload(name, _sizes(*shape), peers, floor, fp8=True, **others)


def gemm_fp8_workloads() -> Iterator[Workload]:
    for m, floor in ((4096, 0.92), (128, None), (16, None)):
        yield timed_blocks(f"blocks, {m}x7168x16384", (m, 7168, 16384), floor)
    peers, by_rows = {"cuBLAS": _cublas}, _sizes(4096, 7168, 16384, "rows", "rows")
    yield Workload("rows, 4096x7168x16384", by_rows, peers, fp8=True)
    yield Workload("host", _sizes(16, 256, 512, "rows", "rows"), peers, host=True)
