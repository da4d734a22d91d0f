"""The interpreter's slices read and write what loops over single elements would."""

from functools import cache
from itertools import product

import pytest
import tilelang.language as T
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileops_portable.interpreter.program import InterpretedProgram
from tileops_portable.language import strided

ROWS, COLUMNS = 3, 5
sizes, offsets = st.integers(1, 7), st.integers(-2, 7)


@cache
def transposing_copy():
    X, Out = strided("x", (None,) * 3, "float32"), strided("out", (None,) * 2, "float32")

    @T.prim_func
    def program(x: X, out: Out, row: T.int32, head: T.int32, to: T.int32, live: T.int32):
        with T.Kernel(1):
            for i, j in T.Parallel(ROWS, COLUMNS):
                if i < live:
                    out[j, to + i] = x[row + i, head, j] + x[0, 0, j]

    return InterpretedProgram(program)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.tuples(sizes, sizes, sizes), st.tuples(sizes, sizes), offsets, offsets, offsets, offsets)
def test_a_box_may_lie_anywhere(x_shape, out_shape, row, head, to, live):
    x = torch.arange(1.0, 1 + torch.Size(x_shape).numel()).view(x_shape)
    values = {place: x[place].item() for place in product(*map(range, x_shape))}
    out, expected = torch.full(out_shape, -1.0), torch.full(out_shape, -1.0)
    for i, j in product(range(min(ROWS, live)), range(COLUMNS)):
        if j < out_shape[0] and 0 <= to + i < out_shape[1]:
            expected[j, to + i] = values.get((row + i, head, j), 0) + values.get((0, 0, j), 0)
    transposing_copy()(x, out, row, head, to, live)
    assert torch.equal(out, expected)


def test_a_loaded_value_outlives_a_store_to_its_place():
    @T.prim_func
    def swap(x: T.Tensor((2, 4), "float32"), last: T.int32):
        with T.Kernel(1):
            for j in T.Parallel(4):
                first = x[0, j]
                x[0, j] = x[1, j]
                x[T.Select(last > 0, 1, 0), j] = first

    x = torch.arange(8.0).view(2, 4)
    InterpretedProgram(swap)(x, 1)
    assert x.tolist() == [[4, 5, 6, 7], [0, 1, 2, 3]]


@pytest.mark.parametrize("length", [4, 2])
def test_lanes_that_differ_may_not_share_a_box(length):
    @T.prim_func
    def program(out: T.Tensor((length,), "int32")):
        with T.Kernel(1):
            for i, j in T.Parallel(3, 4):
                out[j] = i

    with pytest.raises(RuntimeError, match="different values to one place"):
        InterpretedProgram(program)(torch.zeros(length, dtype=torch.int32))


def test_a_parallel_loops_extent_may_be_selected():
    @T.prim_func
    def program(out: T.Tensor((4,), "int32"), few: T.int32):
        with T.Kernel(1):
            for j in T.Parallel(T.Select(few > 0, 2, 4)):
                out[j] = 1

    out = torch.zeros(4, dtype=torch.int32)
    InterpretedProgram(program)(out, 1)
    assert out.tolist() == [1, 1, 0, 0]
