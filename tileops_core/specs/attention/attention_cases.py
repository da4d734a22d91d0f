"""Cases and workloads for `attention`: its forward pass here, the rest beside it.

Each new mix of dtype, head sizes, softcap, sinks and lengths costs a compile, so most cases
have heads of 64 and vary what is a run-time value.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tileops_core.cases import (
    HALVES,
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    Workload,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.attention import Attention
from tileops_core.specs.attention.decode_cases import decode_cases
from tileops_core.specs.attention.formula import unpaged
from tileops_core.specs.attention.gradient_cases import backward_cases, gradient_cases
from tileops_core.specs.attention.inputs import (
    LENGTHS,
    MIXED_LENGTHS,
    QKV,
    dense,
    first_repeated,
    fused,
    no_keys,
    paged,
    square,
)
from tileops_core.specs.attention.option_cases import dense_option_cases
from tileops_core.specs.attention.peers import LLAMA, sdpa_of_whole_heads, sdpa_on
from tileops_core.specs.attention.serving_workloads import dense_steps
from tileops_core.specs.attention.training_workloads import dense_prompts
from tileops_core.specs.attention.wide_cases import dense_wide_cases


def _log_counts(counts: Sequence[int]) -> list[Known]:
    """With a scale of 0, `lse` counts each query's keys, so one key too many shows."""
    return [Known("lse", lambda _: torch.tensor(counts, dtype=torch.float64).log())]


def attention_cases() -> Iterator[Case]:
    for group in (_shapes, _masks, _scores, _lengths, _views, _large, _sequences):
        yield from group()
    yield from decode_cases()
    yield from gradient_cases()
    yield from dense_option_cases()
    yield from dense_wide_cases()


def _shapes() -> Iterator[Case]:
    yield Case("basic", "mha", dense(2, 128, 128, (2, 2)))
    yield Case("basic", "gqa_d128", dense(1, 256, 256, (4, 2), 128, causal=True), dtypes=HALVES)
    yield Case("ragged", "d128", dense(1, 130, 270, dim=128))
    yield Case("ragged", "d128_causal", dense(1, 200, 333, dim=128, causal=True), Check.CONFIGS)
    ones = viewed(dense(1, 296, 296, dim=96), torch.ones_like, "v")
    yield Case("ragged", "d96_ones", ones, known=[Known("out", 1.0)])
    yield Case("ragged", "d96", dense(2, 75, 140, dim=96))
    for dim, v_dim in ((8, 8), (40, 72), (192, 128), (256, 256)):
        arguments = dense(1, 150, 203, dim=dim, v_dim=v_dim, causal=True)
        yield Case("ragged", f"d{dim}_dv{v_dim}", arguments)
    for causal in (False, True):
        name = "causal" if causal else "full"
        for queries, keys in ((1, 1), (1, 300), (3, 129), (63, 65), (129, 127), (257, 385)):
            yield Case("ragged", f"{name}_{queries}x{keys}", dense(2, queries, keys, causal=causal))
        yield Case("ragged", f"{name}_9_heads_over_3", dense(1, 70, 70, (9, 3), causal=causal))
    yield Case("ragged", "decode_71_heads_over_1", dense(1, 1, 77, (71, 1), causal=True))

    yield Case("empty", "no_batch", dense(0, 4, 4))
    yield Case("empty", "no_queries", dense(2, 0, 4, causal=True))
    everything = slice(None)
    yield Case("no_keys", "sk_0", dense(2, 5, 0), known=no_keys(everything, everything))
    for queries, keys in ((5, 2), (300, 20)):
        known = no_keys(0, slice(queries - keys))
        arguments = dense(1, queries, keys, causal=True)
        yield Case("no_keys", f"causal_{queries}x{keys}", arguments, known=known)


def _masks() -> Iterator[Case]:
    for left, right in (
        (0, 0),
        (17, 0),
        (128, 0),
        (40, 70),
        (-1, 5),
        (3, -1),
        (-1, -1),
        (2**40, 2**40),
    ):
        arguments = dense(1, 200, 333, window=(left, right))
        yield Case("ragged", f"window_{left}_{right}", arguments)
    yield Case("ragged", "window_and_causal", dense(1, 270, 270, window=(63, 9), causal=True))
    yield Case("ragged", "window_decode", dense(2, 1, 400, window=(127, 0)))
    known = no_keys(0, slice(128))
    yield Case("no_keys", "window_before_keys", dense(1, 150, 20, window=(4, 2)), known=known)

    for name, options, counts in (
        ("full", {}, [333] * 200),
        ("causal", {"causal": True}, range(134, 334)),
        ("window", {"window": (70, 3)}, [74] * 197 + [73, 72, 71]),
    ):
        arguments = dense(1, 200, 333, scale=0.0, **options)
        yield Case("ragged", f"count_keys_{name}", arguments, known=_log_counts(counts))


def _scores() -> Iterator[Case]:
    for scale in (0.3, -0.2):
        yield Case("basic", f"scale_{scale}", dense(1, 150, 150, causal=True, scale=scale))
    for softcap, scale in ((2.0, 0.125), (30.0, 2.0), (2.0, -0.2), (2.0, 0.0)):
        arguments = dense(1, 150, 150, causal=True, softcap=softcap, scale=scale)
        yield Case("basic", f"softcap_{softcap}_scale_{scale}", arguments)

    with_sinks = dense(2, 140, 135, (4, 2), causal=True, sinks=True)
    sink_alone = [
        Known("out", 0.0, (slice(None), slice(5))),
        Known("lse", lambda arguments: arguments["sinks"][:, None], (..., slice(5))),
    ]
    yield Case("no_keys", "sinks", with_sinks, known=sink_alone)
    yield Case("extreme", "large_sinks", viewed(with_sinks, lambda sinks: sinks * 100, "sinks"))
    no_sinks = viewed(with_sinks, lambda sinks: torch.full_like(sinks, -torch.inf), "sinks")
    yield Case("extreme", "sinks_of_minus_inf", no_sinks, known=no_keys(0, slice(5)))
    yield Case("views", "strided_sinks", viewed(with_sinks, every_other, "sinks"))
    yield Case("no_keys", "sk_0_sinks", dense(2, 5, 0, sinks=True), known=sink_alone)

    def narrow_sinks(make: Inputs) -> dict[str, Any]:
        return {**with_sinks(make), "sinks": make.randn(4)}

    yield Case("basic", "sinks_in_q_dtype", narrow_sinks)

    # Whole-number scores are exact in every dtype, which keeps the tolerance tight.
    def whole_scores(low: int, high: int, scale: float) -> Arguments:
        return lambda make: {
            "q": make.integers(low, high, 1, 150, 2, 64),
            "k": make.integers(low, high, 1, 270, 1, 64),
            "v": make.randn(1, 270, 1, 64),
            "causal": True,
            "scale": scale,
        }

    yield Case("extreme", "large_logits", whole_scores(-1, 1, 64.0))
    yield Case("extreme", "logits_far_below_0", whole_scores(1, 1, -256.0))

    def sloping(make: Inputs) -> dict[str, Any]:
        """Scores rise along the keys for some queries and fall for others, some past float32's
        exponentials within a block."""
        given = dense(1, 257, 1024, dim=128, scale=1 / 16)(make)
        given["q"][..., 0] = (torch.arange(257, device=make.device) - 128)[:, None]
        given["k"][..., 0] = (torch.arange(1024, device=make.device) // 8)[:, None]
        for name in "qk":
            given[name][..., 1:] = 0
        return given

    yield Case("extreme", "sloping_logits", sloping, dtypes=HALVES, hardware=True)


def _lengths() -> Iterator[Case]:
    decode = dense(5, 1, 1000, (4, 2), 128, causal=True, kv_len=[1, 63, 127, 129, 1000])
    yield Case("ragged", "decode_lengths", decode)
    yield Case("poison", "past_kv_len", dense(2, 1, 128, (4, 2), causal=True, kv_len=[1, 37]))
    left_padded = dense(2, 10, 10, causal=True, kv_start=[3, 0])
    yield Case("no_keys", "left_padding", left_padded, known=no_keys(0, slice(3)))
    right_padded = dense(1, 10, 10, causal=True, q_len=[7], kv_len=[7])
    yield Case("no_keys", "right_padding", right_padded, known=no_keys(0, slice(7, None)))

    for name, options in (
        ("full", {}),
        ("causal", {"causal": True}),
        ("scale_0", {"causal": True, "scale": 0.0}),
        ("int64", {"causal": True, "index_dtype": torch.int64}),
        ("every_option", {"window": (50, 3), "softcap": 3.0, "sinks": True}),
    ):
        yield Case(
            "poison", f"ragged_lengths_{name}", dense(4, 150, 300, **MIXED_LENGTHS, **options)
        )
    busy = dense(4, 450, 600, (72, 2), window=(250, 3), softcap=3.0, sinks=True, **MIXED_LENGTHS)
    yield Case("poison", "many_tiles", busy, Check.CONFIGS, hardware=True)
    long = dense(2, 3100, 3300, (6, 2), causal=True)
    yield Case("ragged", "long_d64", long, Check.VALUES | Check.CONFIGS, hardware=True)
    for dim in (64, 128):
        paired = dense(2, 3100, 3300, (12, 2), dim, causal=True)
        yield Case("ragged", f"long_even_groups_d{dim}", paired, hardware=True)
    causal = dense(4, 150, 300, causal=True, **MIXED_LENGTHS)
    strided = viewed(causal, lambda lengths: lengths.repeat_interleave(2)[::2], *LENGTHS)
    yield Case("views", "strided_lengths", strided)
    yield Case("views", "misaligned_lengths", viewed(causal, misaligned, *LENGTHS))
    nothing = dense(4, 9, 140, q_len=[0, 9, 9, 9], kv_start=[0, 0, 70, 135], kv_len=[9, 0, 70, 3])
    yield Case("no_keys", "empty_ranges", nothing, known=no_keys(slice(None), slice(None)))

    valid = {"q_len": [20, 20], "kv_start": [0, 0], "kv_len": [70, 70]}
    for name, values, index_dtype in (
        ("kv_len", [71, 2**31 - 1], torch.int32),
        ("kv_len", [-1, -(2**31)], torch.int32),
        ("kv_len", [2**32 + 1, -(2**32) + 5], torch.int64),
        ("kv_start", [-5, 2**31 - 1], torch.int32),
        ("q_len", [21, 2**31 - 1], torch.int32),
        ("q_len", [-1, -(2**31)], torch.int32),
    ):
        lengths: dict[str, Any] = {**valid, name: values}
        arguments = dense(2, 20, 70, causal=True, index_dtype=index_dtype, **lengths)
        yield Case(
            "bad_values", f"{name}_{values[0]}", viewed(arguments, amid_poison, *QKV), OUT_OF_RANGE
        )


def _views() -> Iterator[Case]:
    def repeated(dim: int, base: Arguments, *names: str) -> Arguments:
        return viewed(base, first_repeated(dim), *names)

    yield Case("views", "fused_projection", fused)
    prefill = dense(2, 70, 135, (4, 2), causal=True)
    for name, base in (("prefill", prefill), ("decode", dense(2, 1, 135, (4, 2), causal=True))):
        for view in (heads_first, amid_poison, misaligned, every_other):
            yield Case("views", f"{view.__name__}_{name}", viewed(base, view, *QKV))
        yield Case("views", f"k_unlike_v_{name}", viewed(base, heads_first, "k"))
        yield Case("views", f"kv_expanded_over_batch_{name}", repeated(0, base, "k", "v"))
        yield Case("views", f"kv_expanded_over_heads_{name}", repeated(2, base, "k", "v"))
    yield Case("views", "q_expanded_over_rows", repeated(1, prefill, "q"))
    yield Case(
        "poison",
        "past_d40",
        viewed(dense(1, 70, 70, dim=40, v_dim=72, causal=True), amid_poison, *QKV),
    )

    def cache_prefix(tensor: Tensor) -> Tensor:
        return torch.cat([tensor, torch.full_like(tensor, torch.nan)], 1)[:, : tensor.shape[1]]

    yield Case("poison", "cache_prefix", viewed(prefill, cache_prefix, *QKV))


def _large() -> Iterator[Case]:
    llama = (32, 8)
    lengths: dict[str, Any] = {
        "q_len": [1100, 1, 640, 0, 1025],
        "kv_start": [0, 900, 129, 0, 1],
        "kv_len": [1500, 1301, 769, 40, 1026],
    }
    decode_lengths = [1 + 997 * sequence % 4100 for sequence in range(33)]
    for name, arguments in (
        ("causal_2000_d128", dense(2, 2000, 2000, llama, 128, causal=True)),
        ("full_2000_d128", dense(1, 2000, 2000, llama, 128)),
        ("causal_2000_d64", dense(2, 2000, 2000, (32, 32), causal=True)),
        ("full_1100x3001_d64", dense(1, 1100, 3001, llama)),
        ("causal_2000x700_d128", dense(1, 2000, 700, llama, 128, causal=True)),
        ("causal_1100_d192_dv128", dense(1, 1100, 1100, llama, 192, v_dim=128, causal=True)),
        ("causal_1100_d256", dense(1, 1100, 1100, llama, 256, causal=True)),
        ("window_2000", dense(1, 2000, 2000, llama, window=(500, 0))),
        ("mixed_lengths", dense(5, 1100, 1500, (16, 4), causal=True, **lengths)),
        (
            "decode_33_sequences",
            dense(33, 1, 4100, llama, 128, causal=True, kv_len=decode_lengths),
        ),
        ("decode_70001_keys", dense(1, 1, 70001, (8, 2), 128, causal=True)),
    ):
        yield Case("ragged", name, arguments, hardware=True)
    counted = dense(1, 2000, 2000, llama, 128, causal=True, scale=0.0)
    yield Case(
        "ragged", "count_2000_keys", counted, known=_log_counts(range(1, 2001)), hardware=True
    )
    # More than a CUDA grid holds in its second or third dimension.
    yield Case("basic", "70000_sequences", dense(70000, 2, 3, causal=True), hardware=True)

    def huge(batch: int, queries: int, keys: int) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            q, kv = make.randn(batch, queries, 8, 128), make.randn(batch, keys, 8, 128)
            return {"q": q, "k": kv, "v": kv}

        return arguments

    yield Case("huge", "kv", huge(2049, 1, 1024), batched=QKV)
    yield Case("huge", "q", huge(2049, 1024, 16), batched=QKV)


def _sequences() -> Iterator[Case]:
    traced = [viewed(dense(2, s, s, causal=True), heads_first, "q") for s in (128, 196, 257)]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    yield Case("basic", "sizes_lse_unused", traced[0], Check.TRACING, unused=("lse",))

    def decode(*kv_len: int) -> Arguments:
        return dense(4, 1, 300, (4, 2), 128, causal=True, kv_len=kv_len)

    later = [decode(300, 1, 0, 0), decode(129, 128, 299, 7)]
    yield Case("basic", "replay_decode", decode(5, 5, 5, 5), Check.STREAMS, then=later)
    prefill = dense(2, 300, 300, (4, 2), 128, causal=True)
    yield Case("basic", "replay_prefill", prefill, Check.STREAMS, then=[prefill] * 2)

    def step(keys: int) -> Arguments:
        queries = keys if keys % 5 == 0 else 1
        batch = 1 + keys % 9
        return dense(batch, queries, keys, causal=True, scale=1 / (7 + keys), kv_len=[keys] * batch)

    for name, keys in (("sweep", range(2, 301, 37)), ("full_sweep", range(2, 301))):
        sweep = [step(count) for count in keys]
        yield Case(
            "basic", name, step(1), Check.COMPILE_STORM, then=sweep, hardware=name != "sweep"
        )


def attention_workloads() -> Iterator[Workload]:
    fa2 = {"FlashAttention-2": sdpa_on(SDPBackend.FLASH_ATTENTION)}
    peers = {"cuDNN": sdpa_on(SDPBackend.CUDNN_ATTENTION), **fa2}
    llama, long = square(4, 4096, LLAMA, 128), square(1, 16384, LLAMA, 128)
    # Few heads, or checking the result would take minutes.
    shorter, longest = (square(1, length, (4, 1), 128) for length in (16384, 131072))
    yield Workload("causal 4x4096 32/8 D128", llama, peers, 1.0)
    yield Workload("causal 1x16384 32/8 D128", long, peers, 1.0)
    yield Workload("causal 1x16384 4/1 D128", shorter, peers)
    yield Workload("causal 1x131072 4/1 D128", longest, peers)
    yield Workload("full 4x4096 32/8 D128", square(4, 4096, LLAMA, 128, causal=False), peers, 0.95)
    yield Workload("causal 16x1024 32/32 D64", square(16, 1024, (32, 32), 64), peers, 0.95)
    yield Workload("causal 2x8192 32/8 D64", square(2, 8192, (32, 8), 64), peers)
    yield Workload("causal 2x4096 16/8 D256", square(2, 4096, (16, 8), 256), peers, 0.95)
    wide = square(2, 4096, (8, 2), 512)
    yield Workload("causal 2x4096 8/2 D512", wide, {"SDPA": sdpa_of_whole_heads}, 2.5)
    yield Workload(
        "backward causal 2x4096 8/2 D512", wide, {"SDPA": sdpa_of_whole_heads}, 2.5, backward=True
    )
    yield Workload("causal 4x4096 32/8 D128 sm80", llama, fa2, 0.9, backend="cuda-sm80")

    yield Workload("backward 4x4096 32/8 D128", llama, peers, 0.95, backward=True)
    yield Workload("backward 1x16384 32/8 D128", long, peers, backward=True)
    yield Workload("backward 1x16384 4/1 D128", shorter, peers, backward=True)
    yield Workload("backward 1x131072 4/1 D128", longest, peers, backward=True)

    mla, cudnn = square(1, 4096, (128, 128), 192, v_dim=128), {"cuDNN": peers["cuDNN"]}
    yield Workload("MLA prefill 1x4096 128 D192/128", mla, cudnn, 0.95)
    yield Workload("backward MLA 1x4096 128 D192/128", mla, cudnn, backward=True)

    gemma = square(2, 8192, (32, 16), 128, window=(1023, 0), softcap=50.0)
    yield Workload("window softcap 2x8192 32/16", gemma, {"FlexAttention": _flex}, 1.5)

    for batch, keys, floor in ((64, 4096, 0.97), (1, 32768, 0.95)):
        decode = paged(dense(batch, 1, keys, LLAMA, 128, kv_len=[keys] * batch), 64)
        name = f"paged decode {batch}x{keys} 32/8"
        yield Workload(name, decode, peers, floor, for_peers=_without_pages)
    yield from dense_prompts()
    yield from dense_steps()
    yield Workload(
        "host", square(1, 128, (8, 8), 128), {"SDPA": sdpa_of_whole_heads}, 1.0, host=True
    )
    yield Workload(
        "host, 16 tokens", square(1, 16, (8, 8), 64), {"SDPA": sdpa_of_whole_heads}, 1.0, host=True
    )


def attention_backward_cases() -> Iterator[Case]:
    return backward_cases(Attention())


def _without_pages(arguments: dict[str, Any]) -> dict[str, Any]:
    """For sequences that fill their pages."""
    caches = {name: unpaged(arguments[name], arguments["block_table"]) for name in "kv"}
    return {"q": arguments["q"], **caches}


def _flex(
    q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], softcap: float, **_: Any
) -> Tensor:
    flex = _compile_flex(q.shape[1], window[0], softcap, q.device)
    out: Tensor = flex(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return out.transpose(1, 2)


@cache
def _compile_flex(
    length: int, behind: int, softcap: float, device: torch.device
) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # Slow.

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= query - behind)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    mask = create_block_mask(visible, None, None, length, length, device=device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, score_mod=capped, block_mask=mask, enable_gqa=True)
