"""Access to the simulator, for the tests that need its toolchain."""

from functools import cache

import pytest

from tileops_ascend.simulator import compiler, layout


@pytest.fixture(scope="session")
def toolchain(missing_toolchain):
    if reason := layout.probe():
        missing_toolchain(f"ascend-sim: {reason}")
    return layout.Toolchain()


@pytest.fixture(scope="session")
def lowered(toolchain):
    """Gives a program's generated source, lowering each only once."""

    @cache
    def lower(program, target="pto", **static):
        path = f"tileops_ascend.{program.removeprefix('tileops_ascend.')}"
        return compiler.lower(path, static, target)

    return lower
