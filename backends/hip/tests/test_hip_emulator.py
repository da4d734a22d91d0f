"""The emulator notices what a GPU would get wrong, and FP8 means what PyTorch means by it."""

import re

import pytest
import tilelang.language as T
import torch
import tvm_ffi

from tileops.backend import Program
from tileops_hip.emulator.build import build_library, load_machine
from tileops_portable.language import assume_aligned, strided
from tileops_portable.matmul import gemm

pytestmark = pytest.mark.compile

BARRIER = "__syncthreads();"


@pytest.fixture(scope="module")
def edited_gemm(emulator, tmp_path_factory):
    """Multiplies small whole numbers with the generated source, after an edit to it."""
    variant = gemm.GemmVariant("bfloat16", "float32")
    tiling = gemm.Tiling(block_m=64, block_n=64, block_k=64, stages=1, threads=256)
    compiler = emulator.compiler()
    compiled = compiler.compile(
        compiler.trace(gemm.program("gemm:tiled_gemm", variant=variant, tiling=tiling))
    )
    a, b = torch.randint(-4, 5, (2, 128, 256), generator=torch.Generator().manual_seed(0))
    load_machine()

    def is_right(edit):
        path = tmp_path_factory.mktemp("edited") / "gemm.so"
        build_library(compiled, edit(compiled.kernel_source), path)
        out, partials = torch.empty(128, 128), torch.empty(1, 1, 8)
        tensors = a.bfloat16(), b.bfloat16(), None, None, None, None, out, partials
        tvm_ffi.load_module(path)["tiled_gemm"](*tensors, 1.0)
        return torch.equal(out, (a @ b.T).float())

    return is_right


def test_the_unedited_source_is_right(edited_gemm):
    assert edited_gemm(lambda source: source)


@pytest.mark.parametrize("which", [0, 1], ids=["before the loads", "before the products"])
def test_a_removed_barrier_is_caught(edited_gemm, which):
    def remove(source):
        barrier = list(re.finditer(re.escape(BARRIER), source))[which]
        return source[: barrier.start()] + source[barrier.end() :]

    assert not edited_gemm(remove)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        (f"if (threadIdx.x < 64) {BARRIER}", "only some waves reached a barrier"),
        (f"if (threadIdx.x % 2) return; {BARRIER}", "only part of a wave reached an MFMA"),
        (f"buf_dyn_shmem[2 * 64 * 64 * 2] = 0; {BARRIER}", "wrote past its LDS"),
    ],
)
def test_a_fault_raises_and_leaves_the_emulator_usable(edited_gemm, statement, reason):
    with pytest.raises(RuntimeError, match=reason):
        edited_gemm(lambda source: source.replace(BARRIER, statement, 1))
    assert edited_gemm(lambda source: source)


def convert(source_dtype, target_dtype):
    rows = T.dynamic("rows")
    Source, Out = strided("x", (rows, 256), source_dtype), strided("y", (rows, 256), target_dtype)

    @T.prim_func
    def program(x: Source, y: Out):
        with T.Kernel(rows, threads=64) as row:
            assume_aligned(x, y)
            for i in T.Parallel(256):
                y[row, i] = x[row, i]

    return program


def converter(emulator, source_dtype, target_dtype):
    static = (("source_dtype", source_dtype), ("target_dtype", target_dtype))
    return emulator.load(Program(f"{__name__}:convert", static)).function


def assert_same(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(*(t.nan_to_num(0).view(torch.int32) for t in (found, expected)))


def test_every_fp8_code_widens_as_in_pytorch(emulator):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[None]
    found = torch.empty(1, 256)
    converter(emulator, "float8_e4m3fn", "float32")(codes, found)
    assert_same(found, codes.float())


def test_floats_round_to_fp8_as_in_pytorch(emulator):
    # Every bfloat16, among which are all the ties, and the floats on either side of each.
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32).view(-1, 256)
    found = torch.empty(values.shape, dtype=torch.float8_e4m3fn)
    converter(emulator, "float32", "float8_e4m3fn")(values, found)
    assert_same(found.float(), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())
