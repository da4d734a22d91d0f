"""The interpreter keeps TileLang's rules, and shows a program's mistakes."""

import pytest
import tilelang.language as T
import torch

from tileops_portable.interpreter.program import InterpretedProgram
from tileops_portable.language import assume_aligned, strided


def shifting_copy(shift, load=True):
    X, Out = (strided(name, (None, None), "float32") for name in ("x", "out"))

    @T.prim_func
    def program(x: X, out: Out):
        with T.Kernel(1):
            assume_aligned(x)
            tile = T.alloc_fragment((4, 4), "float32")
            if load:
                T.copy(x[shift, 0], tile)
            T.copy(tile, out[0, 0])

    return InterpretedProgram(program)


def test_outside_a_tensor_reads_give_zero_and_writes_are_dropped():
    x, surround = torch.arange(12.0).view(3, 4), torch.full((4, 4), 7.0)
    shifting_copy(1)(x, surround[:3, :2])
    assert surround.tolist() == [[4, 5, 7, 7], [8, 9, 7, 7], [0, 0, 7, 7], [7, 7, 7, 7]]


def test_memory_that_was_never_written_is_nan():
    out = torch.zeros(4, 4)
    shifting_copy(0, load=False)(torch.zeros(4, 4), out)
    assert out.isnan().all()


def test_a_false_assumption_is_an_error():
    with pytest.raises(AssertionError, match="assumes"):
        shifting_copy(0)(torch.zeros(4, 5), torch.zeros(4, 4))


@pytest.mark.parametrize("x", [torch.zeros(4, 8)[:, ::2], torch.zeros(4, 4).double()])
def test_a_tensor_unlike_its_declaration_is_refused(x):
    with pytest.raises(TypeError, match="x is declared"):
        shifting_copy(0)(x, torch.zeros(4, 4))


def test_an_unknown_operation_is_named():
    @T.prim_func
    def program(x: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            x[0] = T.sin(x[0])

    with pytest.raises(NotImplementedError, match="sin"):
        InterpretedProgram(program)


def test_float8_saturates_and_its_bits_can_be_read():
    @T.prim_func
    def program(
        x: T.Tensor((4,), "float32"),
        narrow: T.Tensor((4,), "float8_e4m3fn"),
        swapped: T.Tensor((4,), "uint8"),
    ):
        with T.Kernel(1):
            for i in T.Parallel(4):
                narrow[i] = x[i]
                bits = T.reinterpret(narrow[i], "uint8")
                swapped[i] = (bits << 4) | (bits >> 4)

    narrow, swapped = torch.empty(4, dtype=torch.float8_e4m3fn), torch.empty(4, dtype=torch.uint8)
    InterpretedProgram(program)(torch.tensor([1.0, -0.0, 1e3, -17.0]), narrow, swapped)
    assert narrow.float().tolist() == [1, 0, 448, -16]
    assert swapped.tolist() == [0x83, 0x08, 0xE7, 0x8D]


def test_atomic_adds_to_one_place_all_count():
    @T.prim_func
    def program(places: T.Tensor((6,), "int32"), counts: T.Tensor((3,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(6):
                if i > 0:
                    T.atomic_add(counts[places[i]], 1)

    counts = torch.zeros(3, dtype=torch.int32)
    InterpretedProgram(program)(torch.tensor([1, 2, 2, -1, 3, 0], dtype=torch.int32), counts)
    assert counts.tolist() == [1, 0, 2]


def test_a_loop_inside_a_parallel_one_has_an_extent_for_each_index():
    @T.prim_func
    def program(words: T.Tensor((3,), "uint32"), out: T.Tensor((3, 4), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(3):
                for j in T.serial(T.cast(T.popcount(words[i]), "int32")):
                    out[i, j] = 1

    out = torch.zeros(3, 4, dtype=torch.int32)
    InterpretedProgram(program)(torch.tensor([0, 2**31 + 5, 8], dtype=torch.uint32), out)
    assert out.tolist() == [[0, 0, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]]
