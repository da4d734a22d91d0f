"""What imports what, and where each part of an op lives."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tileops import functional
from tileops_core.specs import SPECS

ROOT = Path(__file__).parents[2]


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
