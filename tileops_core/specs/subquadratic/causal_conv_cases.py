"""Cases and workloads for `causal_conv1d`. Each new width, dtype or packing costs a compile."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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
    column_major,
    every_other,
    first_repeated,
    misaligned,
    viewed,
)
from tileops_core.specs.rows.common_cases import TRAINING, backward_cases
from tileops_core.specs.subquadratic.causal_conv import CausalConv1d


def _sizes(
    batch: int,
    length: int,
    channels: int = 24,
    width: int = 4,
    *,
    bias: bool = True,
    state: bool = True,
    weight_dtype: torch.dtype | None = None,
    edges: Sequence[int] | None = None,
    index_dtype: torch.dtype = torch.int32,
    activation: str | None = "silu",
    dilation: int = 1,
) -> Arguments:
    kept = (batch if edges is None else len(edges) - 1, (width - 1) * dilation, channels)
    return lambda make: {
        "x": make.randn(batch, length, channels),
        "weight": make.randn(channels, width, dtype=weight_dtype),
        "bias": make.randn(channels, dtype=weight_dtype) if bias else None,
        "state": make.randn(*kept) if state else None,
        "cu_seqlens": None if edges is None else make.lengths(edges, index_dtype),
        "activation": activation,
        "dilation": dilation,
    }


def _packed(*lengths: int, **options: Any) -> Arguments:
    return _sizes(1, sum(lengths), edges=[0, *accumulate(lengths)], **options)


def _counting(make: Inputs) -> dict[str, Any]:
    """A state of 1, 2 and 3 and an input of 4, whose weights put each in a place of its own."""
    steps = make.lengths([1, 2, 3, 4], make.dtype)[None, :, None].repeat(1, 1, 8)
    weight = make.lengths([27, 9, 3, 1], make.dtype).repeat(8, 1)
    return {"x": steps[:, 3:].clone(), "weight": weight, "state": steps[:, :3].clone()}


def _with_nan_first(x: Tensor) -> Tensor:
    return x.index_fill(1, torch.arange(5, device=x.device), torch.nan)


def causal_conv1d_cases() -> Iterator[Case]:
    small = _sizes(2, 19)
    yield Case("basic", "2x19x24", small, TRAINING | Check.REPEATABILITY | Check.CONFIGS, HALVES)
    yield Case("basic", "bare", _sizes(2, 19, bias=False, state=False, activation=None), TRAINING)
    yield Case("basic", "state_unused", small, TRAINING, unused=("final_state",))
    yield Case("basic", "dilated", _sizes(2, 53, dilation=3), TRAINING)
    known = [Known("out", 58.0), *(Known("final_state", n + 2.0, (0, n)) for n in range(3))]
    yield Case("basic", "counting", _counting, TRAINING, known=known)
    yield Case("basic", "batches", _sizes(3, 9), Check.BATCH_INVARIANCE, batched=("x", "state"))

    yield Case("ragged", "one_token", _sizes(5, 1), TRAINING)
    yield Case("ragged", "shorter_than_the_state", _sizes(2, 2, dilation=5), TRAINING)
    yield Case("ragged", "odd_channels", _sizes(1, 17, 1037), TRAINING)
    yield Case("ragged", "width_1", _sizes(2, 11, width=1), TRAINING, (torch.float32,))
    widest = _packed(9, 30, width=8, dilation=2, weight_dtype=torch.float32, index_dtype=torch.long)
    yield Case("ragged", "width_8", widest, TRAINING)
    yield Case("ragged", "packed", _packed(16, 0, 1, 2, 21, 8, 0), TRAINING | Check.REPEATABILITY)
    yield Case("ragged", "packed_dilated", _packed(5, 49, 3, dilation=3, state=False), TRAINING)
    for name, call in (
        ("3x4099x2056", _sizes(3, 4099, 2056)),
        ("packed_long", _packed(4099, 1, 0, 2048, 777, *[3] * 200, channels=2056, dilation=2)),
    ):
        yield Case("ragged", name, call, TRAINING | Check.REPEATABILITY, hardware=True)

    yield Case("extreme", "large", viewed(small, lambda x: x * 1000, "x"), TRAINING, HALVES)
    spoilt = viewed(_packed(5, 12), _with_nan_first, "x")
    yield Case("poison", "in_another_sequence", spoilt, gives_nan=True)
    for name, sizes in (("tokens", (2, 0)), ("batch", (0, 5)), ("channels", (2, 5, 0))):
        yield Case("empty", f"no_{name}", _sizes(*sizes), TRAINING)
    yield Case("empty", "no_tokens_or_state", _sizes(2, 0, state=False), TRAINING)
    for view in (amid_poison, misaligned, every_other, first_repeated):
        arguments = viewed(small, view, "x", "weight", "bias", "state")
        yield Case("views", view.__name__, arguments, TRAINING)
    yield Case("views", "channels_first", viewed(small, column_major, "x", "state"), TRAINING)
    yield Case("huge", "batch", _sizes(2**10 + 1, 2**9, 2**12), batched=("x", "state"))

    for name, edges in (
        ("descending", (0, 12, 7, 19)),
        ("past_the_end", (0, 7, 2**30, 19)),
        ("negative", (0, -3, 7, 19)),
        ("late_start", (2, 7, 12, 19)),
        ("early_end", (0, 7, 12, 18)),
    ):
        yield Case("bad_values", name, _sizes(1, 19, edges=edges), OUT_OF_RANGE)

    yield Case("basic", "sizes", small, Check.TRACING, then=[_sizes(2, 33), _sizes(2, 50)])
    replays = [_packed(3, 16), _packed(19, 0)]
    yield Case("basic", "replay", _packed(10, 9), Check.STREAMS, then=replays)
    sweep = [_sizes(1 + n % 3, n, 8 * n, dilation=1 + n % 2) for n in (2, 3, 17, 40)]
    yield Case("basic", "sweep", _sizes(1, 1), Check.COMPILE_STORM, then=sweep)


def causal_conv1d_backward_cases() -> Iterator[Case]:
    def with_grads(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
        out, final = CausalConv1d().infer(**given)
        return {"grad": make.randn(*out.shape), "grad_state": make.randn(*final.shape), **given}

    return backward_cases(causal_conv1d_cases(), with_grads)


def causal_conv1d_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _torch_conv1d}
    long = _sizes(4, 8192, 8192, state=False)
    yield Workload("4x8192x8192", long, peers, 0.85, "copy")
    yield Workload("backward 4x8192x8192", long, peers, backward=True)
    packed = _packed(*[700, 3000, 396] * 8, channels=8192, state=False)
    yield Workload("packed 32768x8192", packed, floor=0.85, floor_unit="copy")
    yield Workload("decode 64x8192", _sizes(64, 1, 8192), peers)


def _torch_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor, state: Tensor | None, **_: Any
) -> Tensor:
    padding = weight.shape[1] - 1 if state is None else 0
    inputs = x if state is None else torch.cat([state, x], 1)
    out = F.conv1d(inputs.mT, weight[:, None], bias, padding=padding, groups=len(weight))
    return F.silu(out[..., : x.shape[1]]).mT
