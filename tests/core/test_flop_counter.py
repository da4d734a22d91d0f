"""`FlopCounterMode` counts our operators."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tileops
from tileops import functional as F
from tileops_core.cases import Inputs
from tileops_core.dispatch import OPERATORS
from tileops_core.specs import SPECS


def counted(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


@pytest.mark.parametrize("op", SPECS)
def test_every_op_counts_as_its_spec_says(op):
    spec = SPECS[op]
    case = next(c for c in spec.cases() if c.kind in ("basic", "ragged") and not c.hardware)
    call = spec.split(case.arguments(Inputs(case.dtypes[0], torch.device("cpu"))))
    assert counted(lambda: OPERATORS[op](*call)) == spec.roofline(*call).flops
    with FakeTensorMode() as fake:
        tensors = tuple(t if t is None else fake.from_tensor(t) for t in call[0])
        found = counted(lambda: OPERATORS[op](tensors, call[1]))
    shapes = tuple(t if t is None else t.to("meta") for t in call[0])
    assert found == spec.roofline(shapes, call[1]).flops


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
def test_a_training_step_of_a_linear_layer_counts_as_pytorchs(backend):
    x = torch.ones(5, 64, dtype=torch.bfloat16, requires_grad=True)
    ours, theirs = (
        kind(64, 32, bias=False, dtype=x.dtype) for kind in (tileops.layers.Linear, torch.nn.Linear)
    )
    with tileops.use_backend(backend):
        found = counted(lambda: ours(x).sum().backward())
    assert found == counted(lambda: theirs(x).sum().backward()) == 3 * 2 * 5 * 64 * 32


def test_attention_counts_its_keys_and_its_backward_pass():
    q = torch.ones(1, 8, 2, 16, requires_grad=True)
    forward = 4 * 2 * 8 * 8 * 16
    assert counted(lambda: F.attention(q, q, q).sum().backward()) == 3.5 * forward
    assert counted(lambda: F.attention(q, q, q, kv_len=torch.tensor([4]))) == forward / 2


def test_counting_does_not_specialise_a_graph():
    counts = []

    def attend(q):
        with FlopCounterMode(display=False) as counter:
            out = F.attention(q, q, q)
        counts.append(counter.get_total_flops())
        return out

    graph = make_fx(attend, tracing_mode="symbolic")(torch.ones(3, 9, 2, 16))
    assert counts == [4 * 3 * 2 * 9 * 9 * 16]
    assert next(iter(graph.graph.nodes)).meta["val"].shape[1].node.expr.is_Symbol


@pytest.mark.slow
def test_the_counter_is_imported_only_by_its_user():
    script = """
import sys, torch, tileops
assert "torch.utils.flop_counter" not in sys.modules
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    tileops.functional.gemm(torch.ones(2, 8), torch.ones(4, 8))
assert counter.get_total_flops() == 128
"""
    subprocess.run([sys.executable, "-c", script], check=True)
