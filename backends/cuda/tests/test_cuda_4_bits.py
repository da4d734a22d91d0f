"""Hopper's loop for 4-bit weights has few programs, and a tile for every call."""

import pytest
import torch

from tileops_core.routing import decline_reason, describe_call
from tileops_core.specs import SPECS
from tileops_core.specs.int4.packing import packed_shapes
from tileops_core.specs.model_shapes import MODELS
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.experts.packed import LONGEST_ROW
from tileops_cuda.kernels import EVERY
from tileops_cuda.target import HOPPER, CudaTarget

H100 = CudaTarget(132, 227 << 10, HOPPER)
ROWS = [1, 2, 8, 9, 17, 33, 64, 65, 130, 300, 512, 700, 5000]


def empty(shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def product(m, n, k):
    codes, scales = (empty(shape, torch.int32) for shape in packed_shapes(n, k, 128))
    weight = {"codes": codes, "scales": scales, "n": n, "k": k, "group_size": 128}
    return {"a": empty((m, k)), **weight}


def experts(tokens, size, group_size=None):
    """4 of 32, in MXFP4 or with a `group_size` in INT4."""
    given = {"x": empty((tokens, size)), "ids": empty((tokens, 4), torch.int64)}
    given["weights"] = empty((tokens, 4))
    for name, n in (("gate_up", 2 * size), ("down", size)):
        shapes, dtype = ((n, size // 2), (n, size // 32)), torch.uint8
        if group_size:
            shapes, dtype = packed_shapes(n, size, group_size), torch.int32
            given["group_sizes"] = group_size, group_size
        given[f"w_{name}"], given[f"{name}_scale"] = (empty((32, *x), dtype) for x in shapes)
    return given


def served(op, arguments, target=H100):
    spec = SPECS[op]
    call = describe_call(spec, *spec.split(arguments))
    kernels = (RecipeKernel(op, recipe, lambda device: target) for recipe in EVERY[op])
    return next(k for k in kernels if decline_reason(k, spec, call) is None), call


def programs(op, arguments):
    kernel, call = served(op, arguments)
    return kernel.steps(call, kernel.configs(call)[0]).programs


def test_a_sweep_of_rows_compiles_few_products():
    """The bound is that of docs/kernels.md."""
    widths = {pair for model in MODELS.values() for pair in model.values()}
    found = {p for n, k in widths for m in ROWS for p in programs("gemm_int4", product(m, n, k))}
    assert len(found) <= 7


@pytest.mark.parametrize("group_size", [None, 16, 128])
def test_a_sweep_of_tokens_compiles_few_programs_for_experts(group_size):
    calls = (experts(m, size, group_size) for m in ROWS for size in (32, 2880, LONGEST_ROW))
    found = {program for arguments in calls for program in programs("moe", arguments)}
    assert [program.name for program in found].count("team_experts") == 6
    assert len(found) <= 10


def test_the_longest_rows_take_the_portable_product():
    assert "packed_product" in [p.name for p in programs("moe", experts(1, LONGEST_ROW + 32))]


@pytest.mark.compile
def test_experts_fit_their_registers(compiling_target, disassemble):
    target = compiling_target(132, 227 << 10, HOPPER)
    kernel, call = served("moe", experts(1, 2880), target)
    kernel.launcher(call, kernel.configs(call)[0])
    code = "".join(map(disassemble, target.binaries))
    assert "UTMALDG" in code and "HMMA" in code
    assert " STL" not in code and " LDL" not in code
