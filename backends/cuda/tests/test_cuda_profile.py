"""A profile's figures are those of the binary that runs, as cuobjdump reads them."""

import re

import pytest
import tilelang.language as T
import torch

import tileops
from tileops.backend import Program
from tileops.cli import main
from tileops_core.routing import describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.target import CudaTarget
from tileops_portable.kernels import PORTABLE

AMPERE = (108, 99 << 10, (8, 0))


def two_functions():
    @T.prim_func
    def program(x: T.Tensor((4096,), "int32"), out: T.Tensor((4096,), "int32")):
        T.annotate_pass_configs({"tl.ptxas_register_usage_level": 10})
        with T.Kernel(1, threads=128):
            table, thread = T.alloc_local((100,), "int32"), T.get_thread_binding()
            for i in T.serial(100):
                table[i] = x[thread + i]
            out[thread] = table[x[thread] % 100]  # A run-time index keeps it out of registers.
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((4096,), "int32")
            T.copy(x, tile)
            for i in T.Parallel(4096):
                out[i] = tile[4095 - i]

    return program


@pytest.mark.compile
def test_each_function_has_its_own_figures(compiling_target, disassemble):
    target, program = compiling_target(*AMPERE), Program(f"{__name__}:two_functions", ())
    stacked, shared = sorted(target.profile(program), key=lambda found: found.shared_bytes)
    target.load(program)
    assert (stacked.spilled_bytes, stacked.shared_bytes) == (100 * 4, 0)
    assert (shared.spilled_bytes, shared.shared_bytes) == (0, 4096 * 4)
    usage = disassemble(target.binaries[0], "-res-usage")
    registers = {name: int(n) for name, n in re.findall(r"Function (\w+):\s+REG:(\d+)", usage)}
    assert registers == {found.name: found.registers for found in (stacked, shared)}


@pytest.mark.compile
def test_a_kernel_from_the_disk_cache_has_a_profile(compiling_target, disassemble):
    x = torch.empty(64, dtype=torch.float16)
    spec = SPECS["activation_backward"]
    call = describe_call(spec, *spec.split({"grad": x, "x": x, "kind": "gelu"}))
    kernel = RecipeKernel(spec.name, *PORTABLE[spec.name], lambda device: CudaTarget(*AMPERE))
    target, (program,) = compiling_target(*AMPERE), kernel.steps(call, {}).programs
    target.load(program)
    hits = tileops.cache_info().disk_hits
    target.load(program)
    assert tileops.cache_info().disk_hits == hits + 1
    (found,) = kernel.profile(call, {})
    assert re.search(rf"__global__ .* {found.name}\(", found.source)
    assert f"REG:{found.registers} STACK:0 " in disassemble(target.binaries[-1], "-res-usage")


@pytest.mark.gpu
def test_the_command_on_a_card(capsys):
    assert main(["bench", "--backend", "cuda", "--op", "gemm", "--profile"]) == 0
    printed = capsys.readouterr().out
    rows = re.findall(r"^  (\w+) +(\d+) +0 +([\d,]+)$", printed, re.MULTILINE)
    name, registers, shared = max(rows, key=lambda row: int(row[1]))
    assert re.search(rf"__global__ .* {name}\(", printed)
    # A tile of 128×128 float32 sums, on at most 256 threads; two stages of both operands.
    assert 64 < int(registers) < 256
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    assert 32 << 10 <= int(shared.replace(",", "")) <= limit
