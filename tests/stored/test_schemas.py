"""Exported programs call `torch.ops.tileops`, so its schemas may grow only at their ends."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tileops_core.specs import SPECS

RELEASED = (Path(__file__).with_name("v1") / "schemas.txt").read_text().splitlines()
GROWING_OP = Path(__file__).with_name("growing_op.py")


@pytest.mark.parametrize("released", RELEASED, ids=lambda text: text[9 : text.index("(")])
def test_a_released_schema_is_unchanged(released):
    name = released[len("tileops::") : released.index("(")]
    schema = getattr(torch.ops.tileops, name).default._schema
    added = SPECS[name].added if name in SPECS else ()
    arguments, returns = released.split(") -> ")
    assert str(schema).startswith(arguments + (", " if added else ")"))
    assert str(schema).endswith(f") -> {returns}")
    later = schema.arguments[arguments.count(",") + 1 :]
    assert [(a.name, a.has_default_value()) for a in later] == [(name, True) for name in added]


@pytest.mark.slow
def test_an_exported_program_survives_added_arguments(tmp_path):
    # Two processes, because an op is defined once in each.
    for step in ("export", "load"):
        subprocess.run([sys.executable, GROWING_OP, step, tmp_path], check=True)
