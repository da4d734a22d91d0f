"""`few_headers.h` spares nvcc most of its reading, and takes nothing from a program."""

import io
import subprocess

import pytest

from tileops.backend import Program
from tileops_cuda import toolkit
from tileops_cuda.runtime import library
from tileops_cuda.target import CudaTarget
from tileops_portable.attention.variant import AttentionVariant

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("nvcc")]

TARGET = CudaTarget(132, 227 << 10, (9, 0))
SIZES = {"dim": 64, "v_dim": 64, "block_m": 64, "block_n": 64, "threads": 128}
ATTENTION = Program(
    "tileops_portable.attention.programs.forward:flash_attention",
    (("variant", AttentionVariant("bfloat16", softcap=True)), *SIZES.items()),
)
WANTS_THE_REST = """
#include <tl_templates/cuda/common.h>
#include <algorithm>
#include <cuda/std/cmath>
#include <cuda/std/utility>
#include <functional>
#include <iostream>
#include <vector>

static_assert(std::clamp(5, 0, std::plus()(1, 2)) == 3 && sizeof(std::vector<int>));
__global__ void kernel(half_t *x) {
  const auto both = cuda::std::make_pair(hasin(x[0]), cuda::std::asin(x[1].to_half()));
  x[0] = both.first + half_t(both.second);
}
"""


def compile_text(source, folder, *options, few_headers):
    from tilelang.contrib import nvcc

    from tileops_cuda.compiler import FEW_HEADERS_FLAGS

    (folder / "kernel.cu").write_text(source)
    flags = nvcc.default_compile_options(FEW_HEADERS_FLAGS if few_headers else None)
    command = [toolkit.nvcc(), "-arch=sm_90a", *flags, *options, "kernel.cu", "-o", "output"]
    subprocess.check_call(command, cwd=folder)
    return (folder / "output").read_bytes()


def test_the_instructions_are_those_of_a_plain_compile(disassemble, tmp_path, monkeypatch):
    def instructions(name):
        compiler = TARGET.compiler()
        compiler.build(compiler.trace(ATTENTION), tmp_path / name)
        return disassemble(library.read(io.BytesIO((tmp_path / name).read_bytes()))[1])

    with_few = instructions("few.so")
    monkeypatch.setattr("tileops_cuda.compiler.FEW_HEADERS_FLAGS", "")
    assert "HMMA" in with_few and with_few == instructions("whole.so")


def test_nvcc_reads_about_half(tmp_path):
    source = "#include <tl_templates/cuda/instruction/mma.h>"
    few, whole = (len(compile_text(source, tmp_path, "-E", few_headers=x)) for x in (True, False))
    assert few < 0.6 * whole


def test_a_program_can_include_what_was_kept_out(tmp_path):
    assert compile_text(WANTS_THE_REST, tmp_path, "-cubin", few_headers=True)
