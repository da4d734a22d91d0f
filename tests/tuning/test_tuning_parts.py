"""The files, the comparison of results, and the carrying over of a choice."""

import multiprocessing
import resource
import signal

import pytest
import torch

from tileops_core.cases import Check, Inputs, every_other, first_repeated, misaligned
from tileops_core.plugin import TensorMeta
from tileops_core.specs import SPECS
from tileops_core.tuning import agreement
from tileops_core.tuning.agreement import agree, rounding_of
from tileops_core.tuning.problem import Problem, nearest
from tileops_core.tuning.stand_ins import holding
from tileops_core.tuning.store import Tuning, Tunings

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "error:.*damaged")
FORK = multiprocessing.get_context("fork")


def tuning(call, tile):
    return Tuning(Problem("cpu", "b", "gemm", "k", call), {"tile": tile}, True, [{}] * 5000)


def test_concurrent_writers_lose_nothing_and_readers_see_whole_files(tmp_path):
    def write(writer):
        for turn in range(10):
            Tunings(tmp_path).add(tuning("shared", writer))
            Tunings(tmp_path).add(tuning(f"{writer} {turn}", writer))
            assert Tunings(tmp_path).find(tuning("shared", 0).problem).config["tile"] in range(4)

    writers = [FORK.Process(target=write, args=(writer,)) for writer in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0] * 4
    own = [tuning(f"{writer} {turn}", writer) for writer in range(4) for turn in range(10)]
    assert [Tunings(tmp_path).find(each.problem) for each in own] == own


def test_a_kill_in_mid_write_leaves_the_old_tuning(tmp_path):
    Tunings(tmp_path).add(tuning("call", 1))

    def write():
        """The system kills it at a file's 100th byte."""
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        Tunings(tmp_path).add(tuning("call", 2))

    (writer := FORK.Process(target=write)).start()
    writer.join(60)
    assert writer.exitcode == -signal.SIGXFSZ
    assert Tunings(tmp_path).find(tuning("call", 0).problem) == tuning("call", 1)


@pytest.mark.parametrize(
    ("stored", "index"),
    [
        ({"tile": 128, "slices": 7}, 2),
        ({"tile": 128, "slices": 2}, 1),
        ({"tile": 200, "slices": 8}, 0),
        ({"retired": 3, "tile": 128}, 1),
        ({"tile": "wide"}, 0),
    ],
)
def test_a_stored_choice_becomes_one_of_the_calls_own(stored, index):
    configs = [{"tile": 256, "slices": 1}, {"tile": 128, "slices": 1}, {"tile": 128, "slices": 8}]
    assert nearest(configs, stored) is configs[index]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_another_order_of_sums_agrees_and_a_lost_term_does_not(dtype, seed, monkeypatch):
    monkeypatch.setattr(agreement, "_PIECE", 1000)
    a, b = torch.randn(2, 70, 256, generator=torch.Generator().manual_seed(seed))
    right, rounding = (a @ b.T).to(dtype), rounding_of(dtype)
    assert agree((a.flip(1).double() @ b.flip(1).double().T).to(dtype), right, rounding)
    assert not agree((a[:, 1:] @ b[:, 1:].T).to(dtype), right, rounding)
    for value in (torch.nan, torch.inf, 99):
        spoilt = right.clone()
        spoilt[-1, -1] = value
        assert agree(spoilt, spoilt, rounding)
        assert not agree(spoilt, right, rounding) and not agree(right, spoilt, rounding)


def test_integers_must_be_equal():
    right = torch.arange(2**30, 2**30 + 5)
    assert agree(right.clone(), right, 1.0) and not agree(right + 1, right, 1.0)


@pytest.mark.parametrize("view", [torch.clone, torch.t, every_other, first_repeated, misaligned])
def test_a_stand_in_has_the_layout_that_the_launcher_was_made_for(view):
    given = view(torch.randn(3, 8))
    meta = TensorMeta(tuple(given.shape), given.stride(), given.dtype, given.data_ptr() % 16 == 0)
    copy = holding(given, meta, given.device)
    assert torch.equal(copy, given)
    assert (copy.stride(), copy.data_ptr() % 16 == 0) == (meta.stride, meta.aligned)


@pytest.mark.parametrize("op", [n for n in SPECS if SPECS[n].checked and f"{n}_backward" in SPECS])
def test_a_backward_is_tried_on_lengths_that_its_forward_accepts(op):
    """A candidate's trial has zeros for every tensor that its spec does not list as checked."""
    forward, backward = SPECS[op], SPECS[f"{op}_backward"]
    zeroed = set(forward.checked) & set(backward.tensor_names) - set(backward.checked)
    for case in forward.cases():
        if Check.GRADIENTS in case.checks and not case.is_large:
            given = case.arguments(Inputs(case.dtypes[0], torch.device("cpu")))
            given |= {n: torch.zeros_like(given[n]) for n in zeroed if given.get(n) is not None}
            forward.check_values(**forward.named(*forward.split(given)))
