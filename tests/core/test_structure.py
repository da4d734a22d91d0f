"""What imports what, and where each part of an op lives."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tileops import functional, ops
from tileops_core.specs import SPECS

ROOT = Path(__file__).parents[2]
CORE = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "tileops_core").rglob("*.py")
}


def imports_of(path):
    """Those inside functions and under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in CORE else node.module


def test_the_core_has_no_import_cycle():
    graph = {name: {*imports_of(path)} for name, path in CORE.items()}
    assert any(name.endswith(".dtensor") for name in set().union(*graph.values()))  # A late import.
    graphlib.TopologicalSorter(graph).prepare()


def test_pytorchs_private_names_are_in_one_file():
    private = re.compile(r"\b(torch[\w.]*|forward_ad)\._[A-Za-z]|from torch\S* import .*\b_[a-z]")
    # The benchmark's peers are private ops of PyTorch, and no user's call depends on them.
    found = [name for name, path in CORE.items() if private.search(path.read_text())]
    assert [name for name in found if not name.endswith("_cases")] == ["tileops_core.torch_private"]


def test_importing_tileops_loads_no_cases():
    code = "import sys, tileops; print(*(m for m in sys.modules if m.startswith('tileops')))"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tileops_core.specs.rows.log_softmax" in loaded
    assert [name for name in loaded if name.endswith(("cases", ".inputs", ".peers"))] == []


@pytest.mark.parametrize("op", SPECS)
def test_every_op_has_cases_and_every_public_one_has_workloads(op):
    assert list(SPECS[op].cases())
    assert bool(list(SPECS[op].workloads())) == (op in functional.__all__)


OUTSIDE_SPECS = """
from tileops_core.spec import Spec

class Twice(Spec):
    name = "twice"

class Thrice(Spec):
    name = "thrice"
"""
OUTSIDE_CASES = """
from tileops_core.cases import Case

def twice_cases():
    yield Case("basic", "its_own", lambda make: {"x": make.randn(3)})
"""


def test_a_spec_in_another_package_gives_its_own_cases(tmp_path, monkeypatch):
    (tmp_path / "outside_ops.py").write_text(OUTSIDE_SPECS)
    (tmp_path / "outside_ops_cases.py").write_text(OUTSIDE_CASES)
    monkeypatch.syspath_prepend(tmp_path)
    outside = import_module("outside_ops")
    assert "outside_ops_cases" not in sys.modules
    assert [case.name for case in outside.Twice().cases()] == ["its_own"]
    assert list(outside.Twice().workloads()) == []
    with pytest.raises(AttributeError, match="thrice_cases"):  # Or it would pass, untested.
        outside.Thrice().cases()


OP_CLASSES = {name.removesuffix("Op").lower(): getattr(ops, name) for name in ops.__all__}


def described(*functions):
    found = [p for f in functions for p in inspect.signature(f).parameters.values()]
    return {p.name: (p.annotation, p.default) for p in found if p.name != "self"}


def test_every_function_has_a_spec_and_an_op_class():
    assert {*functional.__all__} <= {*SPECS}
    assert {name.replace("_", "") for name in functional.__all__} == {*OP_CLASSES}


@pytest.mark.parametrize("name", functional.__all__)
def test_an_op_class_has_its_functions_arguments_and_passes_each_on(name, monkeypatch):
    function, cls = getattr(functional, name), OP_CLASSES[name.replace("_", "")]
    assert described(cls.__init__, cls.__call__) == described(function)

    options = {option: object() for option in described(cls.__init__)}
    tensors = {tensor: torch.ones(()) for tensor in described(cls.__call__)}
    op = cls(**options)
    monkeypatch.setattr(op, "_call", dict)
    passed, given = op._options | op(**tensors), options | tensors
    assert op._function is function
    assert {n: id(x) for n, x in passed.items()} == {n: id(x) for n, x in given.items()}


@pytest.mark.parametrize("name", functional.__all__)
def test_a_function_has_its_specs_defaults(name):
    ours, specs = described(getattr(functional, name)), described(SPECS[name].infer)
    for argument in ours.keys() & specs.keys():
        (_, default), (_, specs_default) = ours[argument], specs[argument]
        if inspect.Parameter.empty not in (default, specs_default):
            assert specs_default in (default, (default, default)), argument  # conv2d has pairs.
