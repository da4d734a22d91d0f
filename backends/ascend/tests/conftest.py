"""Access to the simulator, for the tests that need its toolchain."""

from functools import cache

import pytest

from tileops_ascend._simulator import compiler, layout


@pytest.fixture(scope="session")
def toolchain(missing_toolchain):
    if reason := layout.probe():
        missing_toolchain(f"ascend-sim: {reason}")
    return layout.Toolchain()


@pytest.fixture(scope="session")
def lowered(toolchain):
    """Gives a program's generated source, lowering each only once."""
    return cache(lambda program, target="pto", **static: compiler.lower(program, static, target))
