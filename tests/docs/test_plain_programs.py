"""The manual's plain programs give PyTorch's results, and compile for NVIDIA's cards."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tileops.backend import Program
from tileops_cuda.target import CudaTarget, target_of
from tileops_cuda.toolkit import missing_nvcc
from tileops_hip.probe import missing_host_tools
from tileops_hip.target import EMULATED
from tileops_portable.interpreter import INTERPRETER

# The sizes at compile time, those of the inputs, further arguments, and the formula.
PROGRAMS = {
    "gemm": ({"k": 72}, [(70, 72), (100, 72)], (), F.linear),
    "rms_norm": (
        {"width": 1024},
        [(5, 1024), (1024,)],
        (0.25,),
        lambda x, weight, eps: F.rms_norm(x, (1024,), weight, eps),
    ),
    "attention": (
        {"dim": 64},
        [(2, 150, 64)] * 3,
        (),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
    ),
}


@pytest.fixture(params=PROGRAMS)
def example(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    name, (static, *rest) = request.param, PROGRAMS[request.param]
    path = f"examples.programs.plain_{name}:{name}"
    return Program(path, (*static.items(), ("dtype", "float16"))), *rest


def check(example, target, device="cpu"):
    program, shapes, numbers, formula = example
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).half() for shape in shapes]
    expected = formula(*(x.double() for x in inputs), *numbers).half()
    out = torch.full_like(expected, torch.nan)
    target.load(program).function(*inputs, out, *numbers)
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)


def test_on_the_interpreter(example):
    check(example, INTERPRETER)


@pytest.mark.compile
def test_on_the_emulator_which_also_has_layouts_and_barriers(example, missing_toolchain):
    if reason := missing_host_tools():
        missing_toolchain(reason)
    check(example, EMULATED)


@pytest.mark.compile
def test_it_compiles_for_ampere_without_spills(example, missing_toolchain):
    if reason := missing_nvcc():
        missing_toolchain(reason)
    (profile,) = CudaTarget(108, 99 << 10, (8, 0)).profile(example[0])
    assert profile.spilled_bytes == 0 and profile.registers > 0


@pytest.mark.gpu
def test_on_a_card(example):
    check(example, target_of(torch.device("cuda", 0)), "cuda")
