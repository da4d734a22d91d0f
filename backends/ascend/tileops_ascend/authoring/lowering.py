"""From a program's path to its C++ source, the same for the NPU and for the simulator."""

import json
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

import tilelang
from tilelang import tvm

from tileops_ascend.authoring.program import Program

PLATFORM = "A2"
"""The A3 has the same cores, and gets the same source."""
# Programs clamp their own indices, and the compiler knows no tensor's true size.
_PASSES = {"tl.disable_safe_memory_legalize": True}
# The steps of HoistIfThenElse, which would copy loops for each outcome of a run-time option. This
# turns off only a pass that is a step of another.
_SKIPPED = ["tir.InsertHoistIfThenElse", "tir.Simplify", "tir.RemoveNoOp"]


@tvm.instrument.pass_instrument
class _WithoutIdlePasses:
    """These take a quarter of the time, and leave the source as it is: programs have no vectorised
    loops, and the compiler simplifies five times where twice is enough."""

    _NO_SIMPLIFY_AFTER = (
        "tl.LegalizeSafeMemoryAccess",
        "tl.FlattenBuffer",
        "tl.AscendSyncInsert",
    )
    _last = ""

    def should_run(self, module: Any, step: Any) -> bool:
        last, self._last = self._last, step.name
        if step.name == "tir.Simplify":
            return last not in self._NO_SIMPLIFY_AFTER
        return bool(step.name != "tl.LegalizeVectorizedLoop")


def lower(
    program: str, static: Mapping[str, Any], target: str = "pto", platform: str = PLATFORM
) -> str:
    name = program.rpartition(":")[2]
    with Program(name) as traced:
        pkgutil.resolve_name(program)(traced, **static)
    with tvm.transform.PassContext(
        opt_level=3, config=_PASSES, disabled_pass=_SKIPPED, instruments=[_WithoutIdlePasses()]
    ):
        source = tilelang.lower(traced.function, target=target, platform=platform).kernel_source
    description = {"name": name, "parameters": _parameters(source)}
    literal = json.dumps(json.dumps({**description, "workspaces": traced.workspaces}))
    return f'{source}\nextern "C" const char *describe() {{ return {literal}; }}\n'


def _parameters(source: str) -> dict[str, str]:
    """The compiler adds parameters of its own, so they are read from what it wrote."""
    (declared,) = re.findall(r'extern "C" void call\((.*), \w+ ?\*? ?stream\)', source)
    pairs = re.findall(r"([\w *]+?) ?(\w+)(?:, |$)", declared)
    return {name.removesuffix("_handle"): kind for kind, name in pairs}
