"""A newcomer's programs give PyTorch's results on the interpreter. The emulated AMD GPU, which
runs what TileLang generates, confirms that they mean what the interpreter takes them to."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tileops.backend import Program
from tileops_hip.probe import missing_host_tools
from tileops_hip.target import EMULATED
from tileops_portable.interpreter import INTERPRETER

X, PER_ROW, PER_COLUMN = (6, 200), (6,), (200,)


def piecewise(x):
    small = torch.where(x > 0, x.sigmoid() * x**2.5, x.exp() + x.sin() + x.floor())
    return torch.where(x > 1, x.log() + x.sqrt(), small)


def sums_and_counts(x):
    return torch.cat([x.sum(0), x.new_tensor([(x > 0).sum(), 6 * 64, 6])])


def halved_sum_before_a_peak(x):
    total = (x.relu() * ((x > 1.5).cumsum(1) == 0)).sum(1)
    return total / 2 ** total.log2().ceil().relu()


PATTERNS = {
    "elementwise": ([X], piecewise),
    "broadcasting": ([X, PER_ROW, PER_COLUMN], lambda x, s, b: (x * s[:, None] + b).clamp(-1, 1)),
    "reduction": ([X], lambda x: x.abs().sum(1) / x.abs().amax(1)),
    "reducer": ([X], lambda x: x.amin(1) + 9),
    "tiled_product": ([(70, 48), (48, 40)], torch.matmul),
    "gemv_by_iteration": ([X, PER_COLUMN], torch.mv),
    "gemv_by_thread": ([X, PER_COLUMN], torch.mv),
    "online_softmax": ([X], lambda x: x.softmax(1)),
    "atomic_addition": ([X], sums_and_counts),
    "search": ([X], halved_sum_before_a_peak),
    "transposed_view": ([(8, 16)], lambda x: F.pad(x.T.flatten()[1:], (0, 1))),
}


@pytest.fixture(params=PATTERNS)
def check(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    name, (shapes, formula) = request.param, PATTERNS[request.param]
    torch.manual_seed(0)
    dtype = torch.float16 if name == "tiled_product" else torch.float32
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    expected = formula(*(x.double() for x in inputs)).float()

    def run(target):
        out = torch.zeros_like(expected)
        target.load(Program(f"patterns.programs:{name}", ())).function(*inputs, out)
        torch.testing.assert_close(out, expected)

    return run


def test_on_the_interpreter(check):
    check(INTERPRETER)


@pytest.mark.compile
def test_on_the_emulator(check, missing_toolchain):
    if reason := missing_host_tools():
        missing_toolchain(reason)
    check(EMULATED)
