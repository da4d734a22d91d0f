"""Cases and workloads for `gemm_int4` and `dequantize_int4`.

Each new mix of dtype, bias, group size and tile costs a compile, so the cases vary sizes and
strides over a few mixes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Excerpt,
    Inputs,
    Known,
    Workload,
    amid_poison,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.int4.inputs import product, random_weight
from tileops_core.specs.int4.packing import TILE_ROWS, pack_codes, pack_scales, unpack_codes
from tileops_core.specs.matmul.sweeps import row_sweeps

_TRAINING = Check.VALUES | Check.GRADIENTS


def gemm_int4_cases() -> Iterator[Case]:
    for group in (_formats, _ragged, _views, _large, _sequences):
        yield from group()


def _formats() -> Iterator[Case]:
    for m in (136, 4):
        yield Case("basic", f"{m}x128x256", product(m, 128, 256), dtypes=HALVES)
        yield Case("ragged", f"{m}x136x1160", product(m, 136, 1160), Check.CONFIGS)
    for group_size in (16, 32, 96, 64, 256, 576):
        yield Case("basic", f"groups_of_{group_size}", product(3, 72, 576, group_size))
    yield Case("basic", "groups_of_32_many_rows", product(136, 72, 576, 32))
    yield Case("basic", "bias", product(68, 264, 200, batch=(2,), bias=True), _TRAINING)
    yield Case("ragged", "bias_few_rows", product(3, 111, 1160, bias=True))
    # A kernel that splits K must add the bias once.
    yield Case("ragged", "bias_deep", product(136, 72, 3208, bias=True))
    yield Case("basic", "ordered", product(136, 264, 264, ordered=True), _TRAINING)
    yield Case("ragged", "ordered_few_rows", product(3, 72, 1099, ordered=True))
    yield Case("basic", "vector", viewed(product(1, 72, 256), lambda a: a[0], "a"))

    for m in (3, 136):
        yield Case("basic", f"codes_at_zero_{m}_rows", _constant(m, 8), known=[Known("out", 0.0)])
    row_sums = [Known("out", lambda arguments: arguments["a"].double().sum(-1, True) * 1.75)]
    yield Case("basic", "largest_code", _constant(3, 15), known=row_sums)
    large = viewed(product(3, 72, 256), lambda a: a * 3000, "a")
    yield Case("extreme", "large_activations", large, dtypes=HALVES)
    stray = viewed(product(3, 72, 256, ordered=True), _stray, "order")
    yield Case("bad_values", "order", stray, OUT_OF_RANGE)

    yield Case("empty", "no_rows", product(0, 16, 128, bias=True), _TRAINING)
    yield Case("empty", "no_columns", product(8, 0, 128), _TRAINING)
    just_bias = [Known("out", lambda arguments: arguments["bias"])]
    yield Case("empty", "no_depth", product(8, 16, 0, bias=True), _TRAINING, known=just_bias)


def _constant(m: int, code: int) -> Arguments:
    """Every weight is `(code - 8) / 4`."""

    def arguments(make: Inputs) -> dict[str, Any]:
        codes = torch.full((72, 256), code, dtype=torch.uint8, device=make.device)
        ones = torch.ones(2, 72, device=make.device)
        weight = {"codes": pack_codes(codes), "scales": pack_scales(ones / 4, ones * 8)}
        return product(m, 72, 256)(make) | weight

    return arguments


def _stray(order: Tensor) -> Tensor:
    order[:3] = torch.tensor([-1, len(order), 2**31 - 1])
    return order


def _ragged() -> Iterator[Case]:
    for m, n, k in (
        (1, 1, 1),
        (1, 111, 50),
        (1, 576, 1536),
        (7, 111, 1001),
        (8, 24, 4104),
        (9, 17, 128),
        (16, 200, 328),
        (17, 136, 72),
        (40, 136, 2120),
        (63, 1, 200),
        (129, 257, 64),
        (300, 111, 50),
        (257, 192, 576),
    ):
        yield Case("ragged", f"{m}x{n}x{k}", product(m, n, k))


def _views() -> Iterator[Case]:
    def poisoned_past_k(a: Tensor) -> Tensor:
        return torch.nn.functional.pad(a, (0, 6), value=torch.nan)[:, :-6]

    for m in (3, 136):
        for view in (amid_poison, misaligned, every_other):
            arguments = viewed(product(m, 72, 200, bias=True), view, "a", "codes", "scales", "bias")
            yield Case("views", f"{view.__name__}_{m}_rows", arguments)
        # Aligned rows whose last 16 bytes are partly another tensor's.
        yield Case("poison", f"past_k_{m}_rows", viewed(product(m, 72, 50), poisoned_past_k, "a"))
    ordered = viewed(product(3, 72, 200, ordered=True), every_other, "a", "order")
    yield Case("views", "ordered", ordered)
    yield Case("views", "last_token", viewed(product(7, 72, 88, batch=(3,)), _last_token, "a"))

    def one_nan(a: Tensor) -> Tensor:
        a[1, 5] = torch.nan
        return a

    yield Case("poison", "one_row", viewed(product(3, 72, 200), one_nan, "a"), gives_nan=True)


def _last_token(a: Tensor) -> Tensor:
    return a[:, -1:]


def _large() -> Iterator[Case]:
    checks = Check.VALUES | Check.REPEATABILITY
    for m, n, k in (
        (1, 28672, 4096),
        (16, 28672, 4096),
        (1, 50257, 768),
        (5, 8200, 4104),
        (33, 14336, 4104),
        (7857, 2048, 1024),
    ):
        yield Case("ragged", f"{m}x{n}x{k}", product(m, n, k), checks, hardware=True)
    for m, n, k in ((17, 4104, 4104), (61, 28680, 1160), (130, 6152, 2120), (250, 1288, 8200)):
        layer = product(m, n, k, 32, bias=True)
        yield Case("ragged", f"{m}x{n}x{k}_bias", layer, checks | Check.CONFIGS, hardware=True)
    deep = product(1100, 136, 3208, 32, bias=True)
    yield Case("ragged", "1100_rows", deep, checks | Check.CONFIGS, HALVES, hardware=True)
    yield Case("huge", "a", product(2**19 + 9, 64, 4096), batched=("a",))
    yield Case("huge", "out", product(2**19 + 9, 4096, 64), batched=("a",))
    yield Case("huge", "codes", product(2, 2**19 + 64, 2**15), excerpts=_last_weight_rows)


def _last_weight_rows(arguments: dict[str, Any]) -> Iterator[Excerpt]:
    rows = slice(-2 * TILE_ROWS, None)
    last = {"codes": arguments["codes"][-2:], "scales": arguments["scales"][:, rows]}
    place = (slice(None), rows) if "a" in arguments else rows
    yield Excerpt(arguments | last | {"n": 2 * TILE_ROWS}, {"out": place})


def _sequences() -> Iterator[Case]:
    yield Case("basic", "deep", product(3, 72, 4104), Check.REPEATABILITY)
    layer = [product(m, 264, 200, batch=(2,), bias=True, ordered=True) for m in (128, 196, 257)]
    yield Case("basic", "layer_sizes", layer[0], Check.TRACING, then=layer[1:])
    for m in (3, 136):
        replayed = product(m, 72, 1160, ordered=True)
        yield Case("basic", f"replay_{m}_rows", replayed, Check.STREAMS, then=[replayed] * 2)

    yield from row_sweeps(product, 64, 128)


def dequantize_int4_cases() -> Iterator[Case]:
    def weight(n: int, k: int, group_size: int = 128, ordered: bool = False) -> Arguments:
        return lambda make: random_weight(make, n, k, group_size, ordered) | {"dtype": make.dtype}

    yield Case("basic", "128x256", weight(128, 256), dtypes=HALVES)
    for n, k, group_size in ((1, 1, 128), (111, 50, 16), (72, 1160, 96), (24, 577, 577)):
        yield Case("ragged", f"{n}x{k}_by_{group_size}", weight(n, k, group_size))
    ordered = weight(72, 200, ordered=True)
    yield Case("basic", "ordered", ordered, Check.VALUES | Check.TRACING, then=[ordered])
    yield Case("basic", "replay", ordered, Check.STREAMS, then=[ordered] * 2)
    yield Case("bad_values", "order", viewed(ordered, _stray, "order"), OUT_OF_RANGE)
    yield Case("views", "amid_poison", viewed(ordered, amid_poison, "codes", "scales", "order"))
    yield Case("empty", "no_rows", weight(0, 128))
    sizes = [weight(n, 3 * n, 16 * (n // 50 + 1)) for n in range(1, 301, 37)]
    yield Case("basic", "sweep", sizes[0], Check.COMPILE_STORM, then=sizes[1:])
    yield Case("huge", "out", weight(2**19 + 64, 4096), excerpts=_last_weight_rows)


def gemm_int4_workloads() -> Iterator[Workload]:
    peers = {"_weight_int4pack_mm": _pytorch}
    for m, n, k, floor in (
        (1, 28672, 8192, 1.15),
        (16, 28672, 8192, 4.0),
        (1, 4096, 4096, None),
        (2048, 4096, 4096, None),
    ):
        yield Workload(f"{m}x{n}x{k}", product(m, n, k), peers, floor, for_peers=_for_pytorch)


def _for_pytorch(arguments: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's weight is `(code - 8) * scale + offset`, with the even column's nibble high."""
    a, words = arguments["a"], arguments["scales"]
    values = unpack_codes(arguments["codes"], arguments["n"], arguments["k"])
    pairs = (values[:, ::2] << 4 | values[:, 1::2]).contiguous()
    scale = (words & -16).view(torch.float32)
    return {
        "a": a,
        "packed": torch._convert_weight_to_int4pack(pairs, 8),
        "group_size": arguments["group_size"],
        "groups": torch.stack([scale, (8 - (words & 15)) * scale], -1).to(a.dtype),
    }


def _pytorch(a: Tensor, packed: Tensor, group_size: int, groups: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(a, packed, group_size, groups)
