"""What tilelang-ascend makes of the programs. Nothing here runs one."""

import re
import subprocess
from pathlib import Path

import pytest

import tileops_ascend
from tileops.backend import cached_build
from tileops_ascend.simulator import compiler
from tileops_ascend.simulator.layout import Toolchain
from tileops_ascend.simulator.target import SIMULATOR
from tileops_ascend.simulator.type_check import type_check
from tileops_ascend.target import source_digest

pytestmark = pytest.mark.compile

ROWS = {"dtype": "bfloat16", "tile_rows": 8, "tile_width": 1024}
SMALL = ROWS | {"tile_rows": 16, "tile_width": 256}
GEMM = {"dtype": "float16", "out_dtype": "float16", "tile_m": 128, "tile_n": 256}
GEMM |= {"trans_a": False, "trans_b": True, "epilogue": True}
ATTENTION = {"dtype": "bfloat16", "rows": 128, "dim": 128, "v_dim": 128}
ATTENTION |= {"gathered": False, "shared": False}
LATENT = ATTENTION | {"rows": 64, "dim": 576, "v_dim": 512, "gathered": True, "shared": True}
HALF = {"dtype": "bfloat16"}
ROPE = {"dtype": "float16", "table_dtype": "float32"}
# Each program, down each branch that is taken at compile time, and an instruction that it needs.
PROGRAMS = [
    ("matmul.programs.gemm:gemm", GEMM, "mma<"),
    (
        "matmul.programs.gemm:gemm",
        GEMM | {"trans_a": True, "trans_b": False, "epilogue": False},
        "mma<",
    ),
    ("attention.programs.forward:attention", ATTENTION, "CrossCoreWaitFlag"),
    ("attention.programs.forward:attention", LATENT, "CrossCoreWaitFlag"),
    ("rows.programs.norm:norm", ROWS | {"weight_dtype": "float32"}, "Sqrt"),
    ("rows.programs.softmax:softmax", ROWS, "Exp"),
    ("rows.programs.elementwise:elementwise", ROWS, "Exp"),
    ("rows.programs.elementwise:elementwise_backward", SMALL, "Exp"),
    ("rows.programs.norm_backward:norm_backward", SMALL, "Sqrt"),
    ("rows.programs.norm_backward:norm_parameters", SMALL, "Mul"),
    ("rows.programs.softmax:softmax_backward", SMALL, "Exp"),
    ("rows.programs.reduce:reduce", SMALL, "Max"),
    ("rows.programs.reduce:reduce_backward", SMALL, "Div"),
    ("rows.programs.cross_entropy:cross_entropy", SMALL, "Ln"),
    ("rows.programs.cross_entropy:loss_total", {"tile_rows": 8, "tile_width": 1024}, "Div"),
    ("rows.programs.cross_entropy:cross_entropy_backward", SMALL, "Exp"),
    ("rows.programs.rope:rope", ROPE | {"interleaved": False}, "Mul"),
    ("rows.programs.rope:rope", ROPE | {"interleaved": True}, "Gather"),
    ("attention.programs.write_cache:write_cache", {}, "copy_ub_to_gm"),
    *(
        ("attention.programs.backward:attention_backward", HALF | static, "mma<")
        for static in ({"owns_keys": False, "slices": 4}, {"owns_keys": True, "slices": 2})
    ),
    ("attention.programs.merge:merge", {}, "Select"),
    ("attention.programs.merge:merge_backward", {}, "Select"),
    ("matmul.programs.groups:clear", {}, "copy_ub_to_gm"),
    ("experts.programs.route:route", {}, "Compare"),
    ("experts.programs.route:route_backward", {}, "Exp"),
    ("experts.programs.sort:sort", {}, "SetValue"),
    ("experts.programs.pairs:combine", {}, "Add"),
    ("experts.programs.pairs:gate_backward", {}, "Exp"),
    ("latent.programs.index_scores:index_scores", HALF, "mma<"),
    ("latent.programs.topk:topk", {}, "Compare"),
    ("int4.programs.dequantize:dequantize", {}, "ShiftRight"),
    ("rows.programs.sample:sample", {}, "Compare"),
    ("rows.programs.rope:table_backward", {}, "Mul"),
    ("rows.programs.cross_entropy:scale_pull", {}, "Div"),
]


@pytest.fixture
def lowered(lowered):
    """Kept on the disk until a program's files change, since lowering under qemu is slow."""

    def cached(program, target="pto", **static):
        def build(path):
            path.write_text(lowered(program, target, **static))

        sources = source_digest(f"tileops_ascend.{program}"), SIMULATOR.toolchain()
        return cached_build(repr((program, target, static, sources)), ".cpp", build, Path.read_text)

    return cached


def test_every_program_is_listed():
    root = Path(tileops_ascend.__file__).parent
    named = {
        program
        for path in root.glob("*/*.py")
        for program in re.findall(r'program\(\s*"([\w:]+)"', path.read_text())
    }
    assert named == {name.rpartition(".")[2] for name, _, _ in PROGRAMS}


@pytest.mark.parametrize(("program", "static", "instruction"), PROGRAMS)
def test_it_lowers_to_ascendc(lowered, program, static, instruction):
    source = lowered(program, "ascendc", **static)
    assert "tl_templates/ascend/common.h" in source and instruction in source
    assert "not implemented" not in source


@pytest.mark.parametrize(("program", "static", "_"), PROGRAMS)
def test_the_compiler_adds_no_division(lowered, program, static, _):
    """It would assume that they round down, and print them as C's, which round towards 0."""
    lines = lowered(program, "ascendc", **static).splitlines()
    divisions = [line.strip() for line in lines if re.search(" [/%] ", line)]
    value = r"\(?(\(int64_t\))?\w+\)?"
    ours = rf"latch = \({value} / {value}\);|block = block / 2;"
    assert divisions and [line for line in divisions if not re.fullmatch(ours, line)] == []


@pytest.mark.parametrize(
    ("program", "static", "memory"),
    [
        ("rows.programs.softmax:softmax", ROWS | {"tile_rows": 32}, "UB"),
        # The tiles fit, but not with the scratch of their reduction.
        ("rows.programs.softmax:softmax", ROWS | {"tile_rows": 16, "tile_width": 1280}, "UB"),
        ("matmul.programs.gemm:gemm", GEMM | {"tile_n": 512}, "L1"),
        ("matmul.programs.gemm:gemm", GEMM | {"tile_m": 256, "tile_n": 192}, "L0C"),
    ],
)
def test_an_oversized_tile_is_an_error_and_no_crash(lowered, program, static, memory):
    with pytest.raises(RuntimeError, match=rf"ValueError: .* needs \d+ bytes of {memory}, and a"):
        lowered(program, **static)


@pytest.mark.parametrize(("program", "static", "_"), [PROGRAMS[0], PROGRAMS[5]])
def test_the_a3_gets_the_same_source(lowered, program, static, _):
    for_a3 = compiler.lower(f"tileops_ascend.{program}", static, platform="A3")
    assert for_a3 == lowered(program, **static)


WITH_EVERY_PASS = """
import runpy
runpy.run_path({worker!r})["_prepare_imports"]()
from tileops_ascend.authoring import lowering
lowering._WithoutIdlePasses = lowering.tvm.instrument.PassTimingInstrument
open({output!r}, "w").write(lowering.lower("tileops_ascend.{program}", {static!r}))
"""


def test_the_passes_that_are_left_out_would_change_nothing(lowered, tmp_path):
    (program, static, _), output = PROGRAMS[0], tmp_path / "source.cpp"
    worker = str(Path(compiler.__file__).with_name("worker.py"))
    script = WITH_EVERY_PASS.format(
        worker=worker, output=str(output), program=program, static=static
    )
    ours = lowered(program, **static)
    subprocess.run([*Toolchain().python, "-c", script], check=True)
    assert output.read_text() == ours


def test_the_chips_templates_refuse_a_dtype_that_the_vector_unit_lacks(lowered):
    """The simulator checks every program in this way before it builds it."""
    source = lowered("rows.programs.softmax:softmax", **ROWS)
    type_check(source)
    with pytest.raises(RuntimeError, match=r"(?s)refuse the program.*static assertion failed"):
        type_check(source.replace("<float,", "<bfloat16_t,"))
