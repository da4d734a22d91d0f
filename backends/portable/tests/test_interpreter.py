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
