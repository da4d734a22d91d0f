"""The interpreter keeps TileLang's rules, and shows a program's mistakes."""

import inspect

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


def on_each(function, *inputs, dtype=None):
    """Apply a TileLang function to the elements of vectors."""
    out = torch.empty_like(inputs[0], dtype=dtype)
    Inputs = T.Tensor((len(inputs), len(out)), inputs[0].dtype)
    Out = T.Tensor(out.shape, out.dtype)

    def apply(x, i):
        return function(*(x[row, i] for row in range(len(inputs))))

    @T.prim_func
    def program(x: Inputs, out: Out):
        with T.Kernel(1):
            for i in T.Parallel(out.shape[0]):
                out[i] = apply(x, i)

    InterpretedProgram(program)(torch.stack(inputs), out)
    return out


VALUES = torch.tensor(
    [-torch.inf, -30, -2.5, -0.5, -0.0, 0.3, 1, 1.5, 2.5, 7, torch.inf, torch.nan]
)
UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 floor isfinite isinf isnan "
    "log log10 log1p log2 round rsqrt sigmoid sin sinh sqrt tan tanh trunc"
)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name in UNARY.split()
        # TileLang has no isnan, isinf or isfinite for bfloat16.
        for dtype in (torch.float32, torch.float16 if name.startswith("is") else torch.bfloat16)
    ],
)
def test_a_function_of_one_value_is_pytorchs(name, dtype):
    x = VALUES.to(dtype)
    expected = getattr(torch, name)(x)
    found = on_each(getattr(T, name), x, dtype=expected.dtype)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["atan2", "copysign", "fmod", "hypot", "nextafter", "pow"])
def test_a_function_of_two_values_is_pytorchs(name):
    x, y = torch.cartesian_prod(VALUES, VALUES).T
    found = on_each(getattr(T, name), x, y)
    torch.testing.assert_close(found, getattr(torch, name)(x, y), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: T.truncdiv(x, 3), [-2, 0, 0, 2]),
        (lambda x: T.truncmod(x, 3), [-1, -1, 0, 1]),
        (lambda x: x // 3, [-3, -1, 0, 2]),
        (lambda x: x % 3, [2, 2, 0, 1]),
        (T.clz, [0, 0, 32, 29]),
        (lambda x: T.pow(T.cast(x, "float32"), 3), [-343, -1, 0, 343]),
    ],
)
def test_integers(function, expected):
    assert on_each(function, torch.tensor([-7, -1, 0, 7], dtype=torch.int32)).tolist() == expected


@T.macro
def shuffle(x):
    x[0] = T.shfl_xor(x[0], 1)  # Here.


@T.macro
def external(x):
    x[0] = T.call_extern("float32", "j0f", x[0])  # Here.


@T.macro
def sum_in_a_variable(x):
    total = T.alloc_var("float32", init=0.0)
    for i in T.Parallel(8):
        total += x[i]  # Here.


@T.macro
def variable_after_its_loop(x):
    last = T.alloc_var("float32")
    for i in T.Parallel(8):
        last = x[i]
    x[0] = last  # Here.


@T.macro
def thread_in_a_parallel_loop(x):
    for i in T.Parallel(8):
        x[i] = T.get_thread_binding()  # Here.


@T.macro
def race(x):
    total = T.alloc_shared((1,), "float32")
    T.clear(total)
    for i in T.Parallel(8):
        total[0] += x[i]  # Here.


@T.macro
def read_past_shared_memory(x):
    tile = T.alloc_shared((8,), "float32")
    for i in T.Parallel(8):
        x[i] = tile[i + 1]  # Here.


@T.macro
def write_past_shared_memory(x):
    tile = T.alloc_shared((8,), "float32")
    for i in T.Parallel(8):
        if x[i] > 3:
            tile[i + 1] = 0  # Here.


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (shuffle, NotImplementedError, "T.shfl_xor"),
        (external, NotImplementedError, "j0f"),
        (sum_in_a_variable, NotImplementedError, "pass to each other"),
        (variable_after_its_loop, NotImplementedError, "several values"),
        (thread_in_a_parallel_loop, NotImplementedError, "thread's index"),
        (race, RuntimeError, "different values to one place"),
        (read_past_shared_memory, IndexError, r"\[8\] is outside"),
        (write_past_shared_memory, IndexError, r"\[8\] is outside"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_refusal_or_a_mistake_is_named_with_its_line(body, error, words):
    @T.prim_func
    def program(x: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            body(x)

    with pytest.raises(error, match=words) as caught:
        InterpretedProgram(program)(torch.arange(8.0))
    lines, first = inspect.getsourcelines(body.orig_func)
    (line,) = (first + i for i, text in enumerate(lines) if text.endswith("# Here.\n"))
    assert caught.value.__notes__ == [f"at {__file__}:{line}"]


def test_parameters_that_tilelang_would_merge_are_refused():
    Vector = T.Tensor((4,), "float32")

    @T.prim_func
    def program(x: Vector, out: Vector):
        with T.Kernel(1):
            out[0] = x[0]

    with pytest.raises(ValueError, match="share an annotation"):
        InterpretedProgram(program)


def test_a_condition_guards_the_read_on_its_right():
    @T.prim_func
    def program(x: T.Tensor((4,), "float32"), out: T.Tensor((2, 4), "bool")):
        with T.Kernel(1):
            tile = T.alloc_shared((4,), "float32")
            T.copy(x, tile)
            for i in T.Parallel(4):
                out[0, i] = i < 3 and tile[i + 1] > tile[i]
                out[1, i] = i == 3 or tile[i + 1] > tile[i]

    out = torch.empty(2, 4, dtype=torch.bool)
    InterpretedProgram(program)(torch.tensor([1.0, 2, 0, 5]), out)
    assert out.int().tolist() == [[1, 0, 1, 0], [1, 0, 1, 1]]


def test_an_assertion_fails_only_for_an_active_thread():
    @T.prim_func
    def program(x: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                if i > 0:
                    assert x[i] > 0, "not positive"

    InterpretedProgram(program)(torch.tensor([-1.0, 1, 1, 1]))
    with pytest.raises(RuntimeError, match="not positive"):
        InterpretedProgram(program)(torch.tensor([1.0, 1, -1, 1]))


def test_a_thread_copies_a_slice_of_its_own_and_picks_from_it():
    @T.prim_func
    def program(x: T.Tensor((4, 3), "float32"), out: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=4):
            thread = T.get_thread_binding()
            own = T.alloc_local((3,), "float32")
            T.copy(x[thread, :], own)
            out[thread] = own[thread % 3]

    out = torch.zeros(4)
    InterpretedProgram(program)(torch.arange(12.0).view(4, 3), out)
    assert out.tolist() == [0, 4, 8, 9]


def test_a_running_maximum_from_the_end():
    @T.prim_func
    def program(x: T.Tensor((5,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((5,), "float32")
            T.copy(x, tile)
            T.cummax(tile, reverse=True)
            T.copy(tile, x)

    x = torch.tensor([1.0, 5, 2, 3, -1])
    InterpretedProgram(program)(x)
    assert x.tolist() == [5, 5, 3, 3, -1]


def test_threads_leave_a_loop_from_nested_branches():
    @T.prim_func
    def program(out: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=4):
            thread = T.get_thread_binding()
            for turn in T.serial(5):
                if thread > 0:
                    if turn == thread:
                        break
                    out[thread] += 10
                elif turn % 2 == 0:
                    continue
                out[thread] += 1

    out = torch.zeros(4, dtype=torch.int32)
    InterpretedProgram(program)(out)
    assert out.tolist() == [2, 11, 22, 33]


def test_other_atomics_and_a_view_of_another_dtype():
    @T.prim_func
    def program(x: T.Tensor((4,), "int32"), out: T.Tensor((5,), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared((4,), "int32")
            mixed = T.alloc_fragment((1,), "int32")
            T.async_copy(x, tile)
            for i in T.Parallel(4):
                T.atomic_max(out[0], tile[i])
                T.atomic_min(out[1], -tile[i])
                T.atomic_or(out[2], tile[i])
            T.reduce_bitxor(tile, mixed, dim=0)
            out[3] = mixed[0]
            out[4] = T.view(tile, (16,), "uint8")[13]

    out = torch.zeros(5, dtype=torch.int32)
    InterpretedProgram(program)(torch.tensor([3, 5, 8, 0x200], dtype=torch.int32), out)
    assert out.tolist() == [0x200, -0x200, 0x20F, 0x20E, 2]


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


def test_an_atomic_add_gives_each_lane_its_own_ticket():
    @T.prim_func
    def program(queues: T.Tensor((2,), "int32"), tickets: T.Tensor((5,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(5):
                if i > 0:
                    ticket = T.atomic_add(queues[i % 2], 10, return_prev=True)
                    tickets[i] = ticket

    queues, tickets = torch.tensor([1, 2], dtype=torch.int32), torch.zeros(5, dtype=torch.int32)
    InterpretedProgram(program)(queues, tickets)
    assert queues.tolist() == [21, 22] and sorted(tickets.tolist()) == [0, 1, 2, 11, 12]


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
