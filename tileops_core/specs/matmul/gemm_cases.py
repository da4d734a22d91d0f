"""Cases and workloads for `gemm`.

Each new mix of dtype, transposes, epilogue and few or many rows costs a compile, so the cases
vary sizes and strides over a few mixes.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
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
    column_major,
    every_other,
    first_repeated,
    misaligned,
    viewed,
)
from tileops_core.specs.matmul.sweeps import row_sweeps
from tileops_core.specs.rows.activation_backward import ACTIVATIONS

_TRAINING = Check.VALUES | Check.GRADIENTS


def _sizes(
    m: int,
    n: int,
    k: int,
    *,
    batch: tuple[int, ...] = (),
    b_batched: bool = False,
    bias: bool = False,
    trans_a: bool = False,
    trans_b: bool = True,
    **options: Any,
) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        a = make.randn(*batch, *((k, m) if trans_a else (m, k)))
        b = make.randn(*(batch if b_batched else ()), *((n, k) if trans_b else (k, n)))
        return {
            "a": a,
            "b": b * max(k, 1) ** -0.5,  # Results near 1, where the bias and activation matter.
            "bias": make.randn(n) if bias else None,
            "trans_a": trans_a,
            "trans_b": trans_b,
            **options,
        }

    return arguments


def gemm_cases() -> Iterator[Case]:
    for group in (_layouts, _epilogues, _residuals, _tiles, _ragged, _views, _large, _sequences):
        yield from group()


def _layouts() -> Iterator[Case]:
    for trans_a, trans_b in product((False, True), repeat=2):
        name = "nt"[trans_a] + "nt"[trans_b]
        flags: dict[str, Any] = {"trans_a": trans_a, "trans_b": trans_b}
        yield Case("basic", name, _sizes(264, 272, 136, **flags), _TRAINING)
        yield Case("ragged", f"{name}_259x261x77", _sizes(259, 261, 77, **flags), _TRAINING)
        both = _sizes(264, 72, 40, batch=(3,), b_batched=True, **flags)
        yield Case("basic", f"{name}_batched", both)
        shared = _sizes(264, 272, 40, batch=(2,), **flags)
        yield Case("basic", f"{name}_shared_b", shared, _TRAINING)
    two_dims = _sizes(264, 264, 24, batch=(2, 2), b_batched=True)
    yield Case("basic", "two_batch_dims", two_dims, _TRAINING)
    yield Case("basic", "decode_batch", _sizes(1, 136, 256, batch=(5,)))
    yield Case("basic", "batched_few_rows", _sizes(3, 72, 264, batch=(4,), b_batched=True))
    yield Case("basic", "nn_few_rows", _sizes(1, 136, 520, trans_b=False))
    for m in (4, 264):
        yield Case("basic", f"{m}x128x256", _sizes(m, 128, 256), dtypes=HALVES)
        yield Case("ragged", f"{m}x264x584", _sizes(m, 264, 584), Check.CONFIGS)

    zero = [Known("out", 0.0)]
    yield Case("empty", "no_rows", _sizes(0, 16, 32, bias=True), _TRAINING)
    yield Case("empty", "no_columns", _sizes(8, 0, 32), _TRAINING)
    yield Case("empty", "no_batch", _sizes(8, 16, 32, batch=(0,), b_batched=True), _TRAINING)
    yield Case("empty", "no_depth", _sizes(8, 16, 0), _TRAINING, known=zero)
    just_bias = [Known("out", lambda arguments: arguments["bias"])]
    yield Case("empty", "no_depth_bias", _sizes(8, 16, 0, bias=True), known=just_bias)


def _epilogues() -> Iterator[Case]:
    yield Case("basic", "bias", _sizes(132, 264, 72, batch=(2,), bias=True), _TRAINING)
    yield Case("ragged", "bias_259x111x50", _sizes(259, 111, 50, bias=True))
    for activation in ACTIVATIONS:
        arguments = _sizes(264, 264, 72, bias=True, activation=activation)
        yield Case("basic", activation, arguments, _TRAINING)
    # A kernel that splits K must add the bias and activate once, after the last part.
    yield Case("ragged", "silu_3x72x4104", _sizes(3, 72, 4104, bias=True, activation="silu"))
    saturated = viewed(
        _sizes(264, 64, 64, bias=True, activation="gelu_tanh"), lambda a: a * 300, "a"
    )
    yield Case("extreme", "gelu_tanh_saturated", saturated)
    wide = _sizes(264, 264, 72, out_dtype=torch.float32)
    yield Case("basic", "float32_out", wide, _TRAINING)

    def whole_numbers(m: int, k: int) -> Arguments:
        return lambda make: {
            "a": make.integers(0, 9, m, k),
            "b": make.integers(0, 9, 72, k),
            "out_dtype": torch.float32,
        }

    def integer_product(arguments: dict[str, Any]) -> Tensor:
        product: Tensor = arguments["a"].cpu().long() @ arguments["b"].cpu().long().T
        return product

    # Sums that float32 holds and no 16-bit type does.
    for m, k in ((264, 520), (3, 4104)):
        known = [Known("out", integer_product)]
        yield Case("basic", f"float32_sums_{m}x72x{k}", whole_numbers(m, k), known=known)


def with_residual(base: Arguments, *shape: int, dtype: torch.dtype | None = None) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        wide = dtype and torch.promote_types(dtype, make.dtype)
        return base(make) | {"residual": make.randn(*shape, dtype=wide)}

    return arguments


def _residuals() -> Iterator[Case]:
    plain = with_residual(_sizes(132, 264, 72, batch=(2,)), 2, 132, 264)
    yield Case("basic", "residual", plain, _TRAINING | Check.TRACING)
    yield Case("ragged", "residual_259x111x50", with_residual(_sizes(259, 111, 50), 259, 111))
    # It comes after the activation, and once, however K is split.
    late = with_residual(_sizes(3, 72, 4104, bias=True, activation="silu"), 3, 72)
    yield Case("ragged", "residual_after_silu", late, _TRAINING)
    wide = with_residual(_sizes(264, 264, 72), 264, 264, dtype=torch.float32)
    yield Case("basic", "residual_in_float32", wide)
    batched = with_residual(_sizes(264, 72, 40, batch=(3,), b_batched=True), 3, 264, 72)
    yield Case("basic", "residual_batched", batched)
    for view in (amid_poison, misaligned, first_repeated):
        yield Case("views", f"{view.__name__}_residual", viewed(plain, view, "residual"))
    just_that = [Known("out", lambda arguments: arguments["residual"])]
    yield Case(
        "empty", "no_depth_residual", with_residual(_sizes(8, 16, 0), 8, 16), known=just_that
    )
    layer = with_residual(_sizes(4099, 2056, 2048), 4099, 2056)
    yield Case("ragged", "residual_4099x2056x2048", layer, hardware=True)
    step = with_residual(_sizes(7, 2043, 4107, bias=True, activation="silu"), 7, 2043)
    yield Case("ragged", "residual_7x2043x4107", step, Check.VALUES | Check.CONFIGS, hardware=True)


def _tiles() -> Iterator[Case]:
    """Sizes that leave a large card's last wave nearly empty with any one shape of tile."""
    for m, n, k in ((96, 2040, 2056), (380, 6136, 520), (635, 4088, 520), (1100, 4088, 2056)):
        yield Case("ragged", f"tiles_{m}x{n}x{k}", _sizes(m, n, k), Check.CONFIGS, hardware=True)


def _ragged() -> Iterator[Case]:
    for m, n, k in (
        (1, 1, 1),
        (1, 111, 50),
        (1, 264, 1032),
        (2, 8, 8),
        (7, 111, 1001),
        (16, 200, 328),
        (17, 136, 72),
        (63, 1, 200),
        (65, 72, 1),
        (127, 120, 2056),
        (129, 257, 64),
        (300, 8, 8),
        (300, 111, 50),
        (300, 111, 64),
        (513, 264, 200),
    ):
        yield Case("ragged", f"{m}x{n}x{k}", _sizes(m, n, k))


def _views() -> Iterator[Case]:
    def batch_inside(tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)

    for m in (3, 264):
        for view in (amid_poison, misaligned, every_other, first_repeated):
            yield Case(
                "views", f"{view.__name__}_{m}_rows", viewed(_sizes(m, 72, 88), view, "a", "b")
            )
        # Aligned rows whose last 16 bytes are partly another tensor's.
        narrowed = viewed(_sizes(m, 72, 56), lambda t: _poisoned_past(t, 50), "a", "b")
        yield Case("poison", f"past_k_{m}_rows", narrowed)
    for view in (amid_poison, misaligned, every_other, first_repeated):
        yield Case(
            "views", f"{view.__name__}_bias", viewed(_sizes(264, 72, 40, bias=True), view, "bias")
        )
    square = _sizes(264, 264, 72)
    yield Case("views", "column_major", viewed(square, column_major, "a", "b"), _TRAINING)
    yield Case("views", "padded_training", viewed(square, amid_poison, "a", "b"), Check.GRADIENTS)
    transposed = _sizes(264, 72, 50, trans_a=True, trans_b=False)
    yield Case("poison", "past_k_tn", viewed(transposed, amid_poison, "a", "b"))
    batched = _sizes(264, 72, 40, batch=(3,), b_batched=True)
    yield Case("views", "expanded_batch", viewed(batched, first_repeated, "b"))
    yield Case("views", "batch_inside", viewed(batched, batch_inside, "a", "b"))
    yield Case("poison", "between_batches", viewed(batched, amid_poison, "a", "b"))
    last_token = viewed(_sizes(7, 72, 88, batch=(3,)), lambda a: a[:, -1:], "a")
    yield Case("views", "last_token", last_token)


def _poisoned_past(tensor: Tensor, width: int) -> Tensor:
    tensor[..., width:] = torch.nan
    return tensor[..., :width]


def _large() -> Iterator[Case]:
    for m, n, k in (
        (7857, 2048, 1024),
        (7857, 111, 50),
        (2049, 4104, 4104),
        (1, 50257, 768),
        (33, 4104, 4104),
    ):
        yield Case("ragged", f"{m}x{n}x{k}", _sizes(m, n, k), hardware=True)
    for m, n, k in ((1, 4096, 4096), (16, 14336, 4096), (128, 1024, 16384), (4096, 4096, 512)):
        checks = Check.VALUES | Check.REPEATABILITY
        yield Case("basic", f"{m}x{n}x{k}", _sizes(m, n, k), checks, hardware=True)
    layer = _sizes(1500, 3072, 2048, batch=(2,), bias=True, activation="gelu")
    yield Case("basic", "layer", layer, _TRAINING | Check.REPEATABILITY, hardware=True)
    heads = _sizes(520, 264, 128, batch=(70,), b_batched=True)
    yield Case("ragged", "70_batches", heads, hardware=True)
    # More than a CUDA grid holds in its second or third dimension.
    yield Case(
        "basic", "70000_batches", _sizes(3, 8, 16, batch=(70000,), b_batched=True), hardware=True
    )

    yield Case("huge", "a", _sizes(2**19 + 9, 64, 4096), batched=("a",))
    yield Case("huge", "out", _sizes(2**19 + 9, 4096, 64), batched=("a",))

    def experts(make: Inputs) -> dict[str, Any]:
        return {"a": make.randn(257, 2, 4096), "b": make.randn(257, 2048, 4096)}

    yield Case("huge", "b", experts, batched=("a", "b"))


def _sequences() -> Iterator[Case]:
    yield Case("basic", "split_k", _sizes(3, 72, 4104), Check.REPEATABILITY)
    yield Case("basic", "training", _sizes(264, 264, 72, bias=True), Check.REPEATABILITY)

    layer = [_sizes(m, 264, 72, batch=(2,), bias=True, activation="silu") for m in (128, 196, 257)]
    yield Case("basic", "layer_sizes", layer[0], Check.TRACING, then=layer[1:])
    for m in (3, 264):
        replayed = _sizes(m, 72, 4104)
        yield Case("basic", f"replay_{m}_rows", replayed, Check.STREAMS, then=[replayed] * 2)

    yield from row_sweeps(_sizes, 64, 64)


def timed_product(name: str, shape: tuple[int, int, int], floor: float) -> Workload:
    def arguments(make: Inputs) -> dict[str, Any]:
        m, n, k = shape
        return {"a": make.randn(m, k), "b": make.randn(n, k)}

    return Workload(name, arguments, {"cuBLAS": lambda a, b: a @ b.T}, floor)


def gemm_workloads() -> Iterator[Workload]:
    for m, n, k, floor in (
        (4096, 4096, 4096, 0.95),
        (8192, 8192, 8192, 0.95),
        (4096, 28672, 4096, 0.95),
        (128, 7168, 16384, 0.95),
        (1, 14336, 4096, 0.97),
        (16, 14336, 4096, 0.97),
    ):
        yield timed_product(f"{m}x{n}x{k}", (m, n, k), floor)
    yield replace(timed_product("host", (16, 256, 256), 1.2), host=True)
