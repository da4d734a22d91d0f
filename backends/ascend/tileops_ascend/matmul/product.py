"""A product as a step of any kernel: choose the tile, and show each operand as batches of rows."""

import math
from typing import Any

from tileops.backend import Steps, View, programs_in
from tileops_ascend.operands import (
    ACTIVATIONS,
    L1_PITCH,
    dense,
    dtype_name,
    in_rows,
    indices,
    matrix,
    pitch_of,
    reshaped,
)

program = programs_in("tileops_ascend.matmul.programs")

_FEW_ROWS = 32


def refusal(**shapes: tuple[int, ...]) -> str | None:
    """Why `multiply` cannot take operands of those shapes."""
    for name, shape in shapes.items():
        if min(shape[-2:]) > L1_PITCH:
            return f"both sides of {name} are longer than a load into L1 can step, {L1_PITCH}"
    return None


def _is_read_transposed(view: View) -> bool:
    """If it lies so. Or if its rows are too long, in which case it is copied."""
    rows, columns = view.shape[-2:]
    lies_so = view.stride[-2] == 1 and view.stride[-1] >= rows > 1
    return columns > L1_PITCH or (lies_so and rows <= L1_PITCH)


def multiply(
    step: Steps,
    out: View,
    a: View,
    b: View,
    bias: View | None = None,
    activation: str | None = None,
    offsets: View | None = None,
) -> None:
    """`out = activation(a @ b.mT + bias)`, where the rows of `out` are contiguous.

    With `offsets`, `b` has a matrix for each group of the rows, or `out` has one for each group of
    the depth. What no group reaches is left alone.
    """
    flipped = {"a": _is_read_transposed(a), "b": _is_read_transposed(b)}
    (*outer, m, n), k = out.shape, a.shape[-1]
    groups = offsets.shape[0] if offsets else 1
    of_depth = offsets is not None and bool(outer)
    batches = 1 if offsets else math.prod(outer)
    if len(b.shape) == 2 and not flipped["a"]:  # Then the batches are more rows.
        batches, m = 1, batches * m
    # Narrow tiles give few rows more cores to read `b` with.
    few = m <= _FEW_ROWS * (1 if of_depth else groups)
    epilogue = bias is not None or activation is not None
    product = program(
        "gemm:gemm",
        dtype=dtype_name(a.dtype),
        out_dtype=dtype_name(out.dtype),
        trans_a=flipped["a"],
        trans_b=not flipped["b"],
        tile_m=_FEW_ROWS if few else 128,
        tile_n=128 if few else 256,
        epilogue=epilogue,
    )
    values: dict[str, Any] = {}
    for name, view in (("a", a), ("b", b)):
        view = view.mT if flipped[name] else view
        count = 1 if len(view.shape) == 2 else batches * groups
        view = in_rows(step, reshaped(step, view, count, -1, view.shape[-1]), longest=L1_PITCH)
        values |= {**matrix(name, view), f"{name}_batch": view.stride[0] if count > 1 else 0}
    if epilogue:
        values |= {"bias": bias and dense(step, bias), "biased": bias is not None}
        values["activation"] = ACTIVATIONS.index(activation)
    pitch = n if outer else pitch_of(out)
    values |= {"out": out, "out_pitch": pitch, "out_batch": m * n if outer else 0}
    values |= {**indices(step, "offsets", offsets), "groups": groups, "of_depth": of_depth}
    step.launch(product, **values, batches=batches, m=m, n=n, k=k)


def clear_ungrouped(step: Steps, out: View, offsets: View, total: int) -> None:
    """Zero what `multiply` leaves alone in a dense output. `total` is what the offsets cut."""
    columns = out.shape[-1] * out.dtype.itemsize // 2
    step.launch(
        program("groups:clear"),
        **indices(step, "offsets", offsets),
        groups=offsets.shape[0],
        of_depth=len(out.shape) > 2,
        out=out,
        out_pitch=columns,
        total=total,
        rows=out.shape[-2],
        columns=columns,
    )
