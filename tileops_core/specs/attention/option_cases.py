"""Cases for attention's bias and FP8, and for calls whose keys are cut into parts.

They keep to few mixes of static options, since each is a program to compile.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    amid_poison,
    column_major,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.checks import FP8
from tileops_core.specs.attention.inputs import (
    MIXED_LENGTHS,
    QKV,
    boundaries,
    dense,
    first_repeated,
    no_keys,
    packed,
    packed_on_pages,
    paged,
)

_TRAINING = Check.VALUES | Check.GRADIENTS
_LEAST = torch.finfo(torch.float32).min


def biased(base: Arguments, *shape: int, dtype: torch.dtype | None = None) -> Arguments:
    """A boolean bias hides a third of the pairs."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        if dtype == torch.bool:
            return {**given, "bias": make.randn(*shape) > -0.4}
        return {**given, "bias": make.randn(*shape, dtype=dtype) * 2}

    return arguments


def in_fp8(base: Arguments, names: str = "kv", /, **scale_shapes: tuple[int, ...]) -> Arguments:
    """The same call with some of `q`, `k` and `v` as codes, and scales of the given shapes."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        for name, shape in scale_shapes.items():
            given[name] = given[name] * 16
            given[f"{name}_scale"] = (1 + make.randn(*shape, dtype=torch.float32).abs()) / 24
        return given | {name: given[name].to(FP8) for name in names}

    return arguments


def _filled(index: Any, value: float) -> Callable[[Tensor], Tensor]:
    def change(tensor: Tensor) -> Tensor:
        tensor[index] = value
        return tensor

    return change


def dense_option_cases() -> Iterator[Case]:
    for group in (_biases, _masks, _fp8, _cut_keys, _odd_heads):
        yield from group()


def _biases() -> Iterator[Case]:
    case, base = partial(Case, unused=("lse",)), dense(2, 150, 200, (4, 2))
    for shape in ((2, 1, 150, 200), (4, 150, 200), (2, 1, 1, 200), (2, 4, 150, 1), ()):
        name = "x".join(map(str, shape)) or "scalar"
        yield case("basic", f"bias_{name}", biased(base, *shape), _TRAINING)
    causal = biased(dense(1, 270, 400, (3, 1), causal=True, scale=-0.2), 1, 3, 270, 400)
    yield case("ragged", "bias_causal", causal, _TRAINING | Check.CONFIGS)
    yield case("ragged", "bias_odd_keys", biased(dense(1, 70, 131), 70, 131), _TRAINING)
    yield case("ragged", "bias_decode", biased(dense(2, 1, 1500, (4, 2)), 2, 4, 1, 1500))
    whole = biased(base, 2, 4, 150, 200)
    for name, view in (
        *((view.__name__, view) for view in (amid_poison, misaligned, every_other, column_major)),
        ("expanded_over_heads", first_repeated(1)),
        ("expanded_over_queries", first_repeated(2)),
    ):
        yield case("views", f"bias_{name}", viewed(whole, view, "bias"), _TRAINING)
    yield case(
        "basic",
        "bias_deterministic",
        biased(dense(2, 70, 200, (4, 2), deterministic=True), 2, 1, 70, 200),
        Check.REPEATABILITY | Check.BATCH_INVARIANCE,
        batched=(*QKV, "bias"),
    )
    traced = [biased(dense(2, s, s + 8, (4, 2)), 2, 1, s, s + 8) for s in (72, 136)]
    yield case("basic", "bias_sizes", traced[0], Check.TRACING, then=traced[1:])
    yield case("basic", "bias_replay", whole, Check.STREAMS, then=[whole])
    for dim in (128, 256):
        large = biased(dense(2, 1100, 1304, (8, 2), dim, causal=True), 2, 1, 1100, 1304)
        yield case("ragged", f"bias_d{dim}", large, _TRAINING, hardware=True)


def _masks() -> Iterator[Case]:
    """Biases that hide keys, as models make them."""
    base = dense(2, 40, 441, (4, 2))
    additive = biased(base, 2, 1, 40, 441, dtype=torch.float32)
    for name, index, value in (
        ("least_float_on_128_keys", (..., slice(128)), _LEAST),
        ("minus_inf_on_128_keys", (..., slice(128)), -torch.inf),
        ("minus_inf_on_whole_rows", (..., slice(9), slice(None)), -torch.inf),
    ):
        yield Case(
            "extreme", f"bias_{name}", viewed(additive, _filled(index, value), "bias"), _TRAINING
        )
    # The scores are lost in such a bias, so that every key weighs the same.
    tied = viewed(additive, _filled((..., slice(9), slice(None)), _LEAST), "bias")
    long = biased(dense(1, 2, 1500, (4, 1)), 1500, dtype=torch.float32)
    yield Case("extreme", "bias_least_float_on_whole_rows", tied, _TRAINING, unused=("lse",))
    yield Case(
        "extreme", "bias_least_float_on_cut_keys", viewed(long, _filled(..., _LEAST), "bias")
    )

    pairs = biased(dense(2, 150, 208, (4, 2), causal=True), 2, 1, 150, 208, dtype=torch.bool)
    yield Case("basic", "bias_boolean", pairs)
    near = dense(2, 150, 333, (4, 2), window=(70, 0), kv_len=[333, 201])
    yield Case("poison", "bias_boolean_keys", biased(near, 2, 1, 1, 333, dtype=torch.bool))
    options: dict[str, Any] = {"window": (150, 3), "softcap": 3.0, "sinks": True, **MIXED_LENGTHS}
    loaded = biased(dense(4, 150, 300, **options), 4, 1, 150, 300, dtype=torch.bool)
    yield Case("poison", "bias_boolean_every_option", loaded, _TRAINING)
    on_pages = paged(dense(2, 3, 300, (4, 2), causal=True, kv_len=[300, 77]), 16)
    holes = biased(on_pages, 2, 1, 1, 304, dtype=torch.bool)
    yield Case("poison", "bias_boolean_paged", holes)
    nothing = viewed(holes, _filled(1, False), "bias")
    yield Case("no_keys", "bias_boolean_hides_all", nothing, known=no_keys(1, slice(None)))


def _one_code(base: Arguments) -> Arguments:
    """Every value is a code of 2, with a scale of a half."""
    codes = viewed(base, lambda v: (v.float() * 0 + 2).to(FP8), "v")
    return viewed(codes, lambda scale: torch.full_like(scale, 0.5), "v_scale")


def _fp8() -> Iterator[Case]:
    def decode(queries: int, kv_len: list[int], page: int, **shapes: tuple[int, ...]) -> Arguments:
        sizes = dense(len(kv_len), queries, max(kv_len), (8, 2), 128, causal=True, kv_len=kv_len)
        return in_fp8(paged(sizes, page), **{"k": (), "v": (), **shapes})

    for queries, page, shape in ((1, 16, ()), (3, 48, (2,)), (70, 16, (3, 2))):
        arguments = decode(queries, [1100, 77, 129], page, k=shape, v=shape)
        yield Case(
            "poison", f"fp8_cache_{queries}_queries", arguments, Check.VALUES | Check.CONFIGS
        )
    one = [Known("out", 1.0)]
    yield Case("basic", "fp8_cache_one_key", _one_code(decode(1, [1], 16)), known=one)
    yield Case("basic", "fp8_cache_cut_keys", _one_code(decode(1, [2000], 16)), known=one)
    by_head = decode(2, [300, 40], 16, k=(2, 2), v=(2, 2))
    signs = viewed(
        viewed(by_head, _filled(0, -0.05), "k_scale", "v_scale"), _filled((1, 0), 0), "k_scale"
    )
    yield Case("extreme", "fp8_scales_of_0_and_less", signs)
    for view in (amid_poison, column_major, first_repeated(0)):
        yield Case(
            "views", f"fp8_scales_{view.__name__}", viewed(by_head, view, "k_scale", "v_scale")
        )
    for view in (amid_poison, misaligned):
        yield Case("views", f"fp8_cache_{view.__name__}", viewed(by_head, view, "k", "v"))
    yield Case("basic", "fp8_cache_replay", by_head, Check.STREAMS, then=[by_head])
    yield Case(
        "basic",
        "fp8_sizes",
        by_head,
        Check.TRACING,
        then=[decode(3, [99, 200], 16, k=(2, 2), v=(2, 2))],
    )

    def prefill(base: Arguments) -> Arguments:
        return in_fp8(base, "qkv", q=(2,), k=(), v=(1,))

    plain = prefill(dense(2, 200, 333, (4, 2), 128, causal=True))
    yield Case("ragged", "fp8_prefill", plain, Check.VALUES | Check.CONFIGS)
    yield Case("basic", "fp8_prefill_one_code", _one_code(plain), known=one)
    yield Case("extreme", "fp8_prefill_negative_scale", viewed(plain, torch.neg, "q_scale"))
    options: dict[str, Any] = {"window": (50, 3), "softcap": 3.0, "sinks": True, **MIXED_LENGTHS}
    yield Case("poison", "fp8_every_option", prefill(dense(4, 150, 300, (4, 2), **options)))
    unscaled = in_fp8(dense(1, 70, 140, dim=40, v_dim=72))
    yield Case("ragged", "fp8_d40_dv72_unscaled", unscaled, dtypes=(torch.float16,))
    wide = dense(2, 1100, 1500, (8, 2), 256, causal=True)
    yield Case("ragged", "fp8_prefill_d256", prefill(wide), hardware=True)
    yield Case("ragged", "fp8_keys_d256", in_fp8(wide, k=(), v=()), hardware=True)


def _cut_keys() -> Iterator[Case]:
    """Too few tiles to fill even a small device."""
    for queries, heads, window in ((17, (1, 1), None), (40, (3, 1), None), (20, (2, 1), (700, 0))):
        sizes = dense(1, queries, 1500, heads, 128, causal=True, kv_len=[1490], window=window)
        yield Case("poison", f"cut_keys_{queries}_queries", paged(sizes, 16))
    yield Case("ragged", "cut_keys_unpaged", dense(1, 20, 1500, (1, 1), causal=True))
    many = dense(1, 128, 40000, (8, 2), 128, causal=True, kv_len=[39999])
    yield Case("ragged", "cut_keys_128_queries", paged(many, 16), hardware=True)
    drafts = dense(
        32, 8, 4096, (64, 4), 128, causal=True, kv_len=[4096 - 97 * b for b in range(32)]
    )
    yield Case("ragged", "cut_keys_drafted_tokens", paged(drafts, 16), hardware=True)


def _odd_heads() -> Iterator[Case]:
    """They are padded to the heads of 64 that other cases have compiled."""
    for queries in (2, 70):
        sizes = dense(2, queries, 90, (4, 2), 59, v_dim=61, causal=True)
        yield Case("ragged", f"d59_dv61_{queries}_queries", sizes, _TRAINING, unused=("lse",))
    yield Case("ragged", "d59_paged", paged(dense(2, 1, 90, (4, 2), 59, kv_len=[90, 7]), 16))


def varlen_option_cases() -> Iterator[Case]:
    odd = packed(boundaries(70, 3), dim=123, causal=True)
    yield Case("ragged", "d123", odd, _TRAINING, unused=("lse",))
    mixed = partial(packed_on_pages, heads=(8, 2), dim=128, causal=True)
    q_len, kv_len = [1, 70, 0, 4, 1], [2100, 280, 50, 129, 0]
    yield Case(
        "poison", "cut_keys", mixed(q_len, kv_len, 2100, 16, spare=2), Check.VALUES | Check.CONFIGS
    )
    options: dict[str, Any] = {"softcap": 3.0, "sinks": True, "window": (1500, 3), "heads": (3, 1)}
    loaded = packed_on_pages([3, 1], [2100, 9], 2100, 48, index_dtype=torch.int64, **options)
    yield Case("poison", "cut_keys_every_option", loaded)
    cached = packed(boundaries(1, 30, 2), boundaries(1900, 63, 1), (8, 2), causal=True)
    yield Case("ragged", "cut_keys_unpaged", cached, _TRAINING, unused=("lse",))
    counts, lengths = [int(b % 7 == 0) for b in range(300)], [1 + 37 * b % 90 for b in range(300)]
    yield Case("ragged", "300_sequences", mixed(counts, lengths, 90, 16, heads=(2, 1)))
    codes = in_fp8(mixed(q_len, kv_len, 2100, 16, spare=2), k=(5, 2), v=(2,))
    yield Case("poison", "fp8_cache", codes)
    yield Case(
        "basic",
        "fp8_cache_one_key",
        _one_code(in_fp8(mixed([1], [1], 1, 16), k=(), v=())),
        known=[Known("out", 1.0)],
    )
    prompts = packed(boundaries(200, 1, 35), heads=(4, 2), rows=(240, 240), causal=True)
    yield Case("poison", "fp8_prefill", in_fp8(prompts, "qkv", q=(3, 2), k=(3, 2), v=(3, 2)))

    def step(size: int) -> Arguments:
        counts = [1] * (size % 9) + [size] * (size % 3)
        return mixed([*counts, 2], [*(n + 7 * size % 300 for n in counts), 2 * size], 600, 16)

    yield Case(
        "basic",
        "sweep_of_mixes",
        step(1),
        Check.COMPILE_STORM,
        then=[*map(step, range(2, 300, 49))],
    )
    server = [1] * 300 + [4] * 20 + [700]
    held = [count + 997 * b % 3000 for b, count in enumerate(server)]
    held[7] = 30000
    busy = mixed(server, held, 30000, 64, heads=(8, 1))
    yield Case("ragged", "321_sequences", busy, hardware=True)
    first, *later = (
        mixed(q_len, kv_len, 9000, 16, spare=600 - sum(q_len))
        for q_len, kv_len in (
            ([1, 1, 1, 1], [5, 5, 5, 5]),
            ([1, 1, 0, 4], [9000, 3, 0, 7001]),
            ([1, 500, 70, 1], [129, 8000, 70, 8999]),
        )
    )
    yield Case("basic", "cut_keys_replay", first, Check.STREAMS, then=later)
    for dim, v_dim in ((192, 128), (256, 256)):
        wide = mixed([1, 300, 5], [9000, 1000, 77], 9000, 16, dim=dim, v_dim=v_dim)
        yield Case("poison", f"cut_keys_d{dim}", wide, hardware=True)
