"""Z3 is skipped only where it has no time to answer, and the generated code stays the same.

Each script runs in a new process, which has not imported TileLang yet.
"""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("nvcc")]

START = """
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tileops.backend import Program
from tileops_cuda.target import CudaTarget
from tileops_portable import prover
from tileops_portable.attention.variant import AttentionVariant

compiler = CudaTarget(132, 227 << 10, (9, 0)).compiler()

from tilelang import tvm

def z3_answers():
    x, y = (tvm.tirx.Var(name, "int32") for name in "xy")
    analyzer = tvm.arith.Analyzer()
    analyzer.set_z3_rlimit(100_000)
    return analyzer.can_prove(2 * x + 3 * y < 2 * tvm.tirx.max(x, 2 * y) + 3 * abs_of(y) + 1)

def abs_of(value):
    return tvm.tirx.Select(value < 0, -value, value)

sizes = {"dim": 64, "v_dim": 64, "block_m": 64, "block_n": 64, "threads": 128}
variant = AttentionVariant("bfloat16", kv_len="int32")
path = "tileops_portable.attention.programs.forward:flash_attention"
quick = compiler.trace(Program(path, (("variant", variant), *sizes.items())))
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", START + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_only_the_thread_that_compiles_a_quick_program_goes_without_z3():
    run("""
def lower(*arguments):
    raise LookupError(z3_answers(), ThreadPoolExecutor().submit(z3_answers).result())

thorough = quick.without_attr("tilelang_pass_configs")
for traced, expected in [(thorough, (True, True)), (quick, (False, True))]:
    with mock.patch.object(type(compiler), "lower", lower):
        try:
            compiler.compile(traced)
        except LookupError as error:
            answers = error.args
    assert answers == expected and z3_answers()
""")


def test_the_source_is_that_of_a_compile_that_asks():
    run("""
with mock.patch.object(prover, "giving_up"):
    asked = compiler.compile(quick).kernel_source
assert compiler.compile(quick).kernel_source == asked
""")
