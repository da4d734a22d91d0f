"""A compiled kernel is keyed on what its program is, and not on the files around it."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.compile

PROGRAM = """
import tilelang.language as T
from toys.shared import fill

def {name}():
    print("tracing {name}")

    @T.prim_func
    def program(out: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            {statement}

    return program
"""
SHARED = """
import tilelang.language as T

@T.macro
def fill(out, value):
    for i in T.Parallel(32):
        out[i] = value * 1.0
"""
BACKEND = """
from tileops_cuda.target import CudaTarget

class ToyTarget(CudaTarget):
    pass
"""
FORMULA = """
import torch, tileops
from tileops_core.routing import describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.target import CudaTarget
from tileops_portable.authoring import ElementwiseOperator
from elsewhere import combine

class Add(ElementwiseOperator):
    name, arguments = "add", ("a", "b")
    formula = staticmethod(lambda math, a, b: [combine(a, b)])

call = describe_call(SPECS["add"], (torch.ones(8), torch.ones(8)), ())
target = CudaTarget(108, 99 << 10, (8, 0))
kernel = RecipeKernel("add", Add, lambda device: target)
target.build(*kernel.steps(call, kernel.configs(call)[0]).programs)
print(tileops.cache_info().compiles)
"""
LOAD = """
import tileops
from tileops.backend import Program
from toys import ToyTarget

for name in ("first", "second", "alone"):
    before = tileops.cache_info().compiles
    ToyTarget(108, 99 << 10, (8, 0)).build(Program(f"toys.{name}:{name}", ()))
    if tileops.cache_info().compiles > before:
        print("compiled", name)
"""


def test_an_edit_rebuilds_only_the_programs_that_it_changes(nvcc, tmp_path):
    package = tmp_path / "toys"
    package.mkdir()
    (package / "__init__.py").write_text(BACKEND)
    (package / "shared.py").write_text(SHARED)
    statements = {"first": "fill(out, 1)", "second": "fill(out, 2)", "alone": "T.fill(out, 3)"}
    for name, statement in statements.items():
        (package / f"{name}.py").write_text(PROGRAM.format(name=name, statement=statement))
    settings = {"TILEOPS_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def load_all():
        command = [sys.executable, "-c", LOAD]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | settings, text=True)

    def compiled_after(file, old, new):
        (package / file).write_text((package / file).read_text().replace(old, new))
        return [line.split()[1] for line in load_all().splitlines() if line.startswith("compiled")]

    assert load_all().count("compiled") == 3
    assert load_all() == "", "a warm start traces nothing"
    assert compiled_after("first.py", "fill(out, 1)", "fill(out, 1 + 1e-6)") == ["first"]
    assert compiled_after("shared.py", "value * 1.0", "value * 2.0") == ["first", "second"]
    assert compiled_after("shared.py", "@T.macro", "# Lines move.\n@T.macro") == []


def test_a_plugins_formula_is_never_stale(nvcc, tmp_path):
    settings = {"TILEOPS_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def compiles(formula):
        (tmp_path / "elsewhere.py").write_text(f"combine = lambda a, b: {formula}")
        command = [sys.executable, "-c", FORMULA]
        return int(subprocess.check_output(command, cwd=tmp_path, env=os.environ | settings))

    assert [compiles(formula) for formula in ("a - b", "a + b", "(a + b)")] == [1, 1, 0]
