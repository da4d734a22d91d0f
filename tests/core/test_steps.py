"""The executor gives each program the tensors that its steps describe."""

import random
import weakref

import pytest
import torch

from tileops.backend import Loaded, Program, Steps, View
from tileops_core.steps.executor import make_launcher
from tileops_core.steps.views import Base

CPU = torch.device("cpu")
PROGRAM = Program("anywhere:program", ())


def view_of(tensor, role="input"):
    base = Base(role, "x", tuple(tensor.shape), tensor.stride(), tensor.dtype)
    return View.of(base, tensor.data_ptr() % 16 == 0)


def run(steps, function, *tensors, parameters=("x",), role="input"):
    names = [["x"] * len(tensors), []][:: 1 if role == "input" else -1]
    make_launcher(steps, *names, CPU, lambda program: Loaded(function, parameters))(*tensors)


def received(tensor, bring):
    steps, found = Steps(), []
    steps.launch(PROGRAM, x=bring(steps, view_of(tensor)))
    run(steps, found.append, tensor)
    return found[0]


def read(tensor, shape=None):
    return received(tensor, lambda steps, view: steps.read(view, shape, align=8))


def random_view(rng):
    sizes = [rng.choice([1, 2, 3, 8, 16]) for _ in range(3)]
    view = torch.randn([2 * size + 8 for size in sizes]).bfloat16().permute(rng.sample(range(3), 3))
    for dim in range(3):
        start, step = rng.choice([0, 0, 1, 8]), rng.choice([1, 1, 2])
        view = view[(slice(None),) * dim + (slice(start, start + step * sizes[dim], step),)]
    return view[:1].expand(3, -1, -1) if rng.random() < 0.2 else view


@pytest.mark.parametrize("flatten", [False, True])
def test_any_view_arrives_aligned_and_zero_padded(flatten):
    rng = random.Random(0)
    for _ in range(300):
        view = random_view(rng)
        expected = view.flatten(0, 1) if flatten else view
        found, width = read(view, expected.shape), view.shape[-1]
        assert torch.equal(found[..., :width], expected)
        assert not found[..., width:].any()
        assert found.data_ptr() % 16 == 0 and found.shape[-1] % 8 == 0 and found.stride(-1) == 1
        assert all(stride > 0 and stride % 8 == 0 for stride in found.stride()[:-1])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.transpose(0, 1),
        lambda x: x[:, 1:3, 8:24],
        lambda x: x.as_strided((1, 4, 32), (3, 32, 1)),
    ],
)
def test_an_aligned_view_is_used_in_place(view):
    tensor = view(torch.zeros(2, 4, 32, dtype=torch.bfloat16))
    assert read(tensor).data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_what_a_program_writes_reaches_any_output_and_nothing_beside_it(dtype):
    rng = random.Random(1)
    for _ in range(200):
        out = random_view(rng)
        if 0 in out.stride():
            continue
        values, steps = torch.randn(out.shape).bfloat16(), Steps()
        expected = out._base.clone()
        expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(values)
        rows = values.flatten(0, 1)
        steps.launch(PROGRAM, x=steps.write(view_of(out, "output"), rows.shape, 8, dtype))

        def write(x, rows=rows):
            assert x.dtype == (dtype or rows.dtype) and x.shape[1] % 8 == 0 and x.stride(1) == 1
            x.fill_(torch.nan)[:, : rows.shape[1]] = rows

        run(steps, write, out, role="output")
        assert torch.equal(out._base, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[1, 1:, 8:],
        lambda x: x.mT[None, ..., 3],
        lambda x: x.movedim(0, 1)[:1].expand((5, 2, 16)),
        lambda x: x.view(torch.int8),
        lambda x: x[..., 4:12].view(torch.float32),
        lambda x: x.view(torch.int16)[:, 2:, 1:],
    ],
)
def test_a_views_methods_mean_what_a_tensors_do(change):
    tensor = torch.arange(3 * 4 * 32, dtype=torch.uint8).view(3, 4, 32)[1:, :, 16:]
    found, expected = received(tensor, lambda _, view: change(view)), change(tensor)
    assert (found.data_ptr(), found.dtype) == (expected.data_ptr(), expected.dtype)
    assert torch.equal(found, expected)
    assert change(view_of(tensor)).aligned == (expected.data_ptr() % 16 == 0)


def test_arguments_go_by_name_and_an_unknown_name_is_an_error():
    steps, found = Steps(), []
    steps.launch(PROGRAM, third="3)\n", first=1.5)
    run(steps, lambda *given: found.append(given), parameters=("first", "second", "third"))
    run(steps, lambda **given: found.append(given), parameters=None)
    assert found == [(1.5, None, "3)\n"), {"first": 1.5, "third": "3)\n"}]
    with pytest.raises(TypeError, match="program has no parameter third"):
        run(steps, print, parameters=("first",))


def test_scratch_lives_from_its_first_use_to_its_last():
    steps, seen, alive = Steps(), [], []
    first, second = (steps.scratch("same name", (4,), torch.float32) for _ in range(2))
    for scratch in (first, second, first, second):
        steps.launch(PROGRAM, x=scratch)

    def note(x):
        seen.append(weakref.ref(x))
        alive.append(len({id(tensor) for ref in seen if (tensor := ref()) is not None}))

    run(steps, note)
    assert alive == [1, 2, 2, 1]
    assert [ref() for ref in seen] == [None] * 4
