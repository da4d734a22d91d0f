"""What a kernel knows of the machine that will run its tile program."""

import pkgutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from tileops.backend import Loaded, Profile, Program, no_fork
from tileops_portable import prover

PARSING = threading.RLock()
"""TileLang parses Python to import a macro or to trace a program. In some releases of CPython,
that fails if two threads do it at once."""


@dataclass(frozen=True)
class Target:
    processors: int
    """Streaming multiprocessors (SMs), or AMD's compute units."""
    shared_bytes: int
    """The most shared memory that one block may use."""
    compiler_class: ClassVar[str]
    """As `"module:Class"`, so that choosing a kernel does not import it."""
    lowers: ClassVar[bool] = True
    """Whether that turns programs into machine code."""

    def has_rules(self) -> bool:
        """Whether the kernels' defaults need no tuning: they were measured on this kind of
        device, or it is a simulator."""
        return False

    def overlaps_launches(self) -> bool:
        """Whether a launch may start before the one that it depends on has ended."""
        return False

    def has_warpgroups(self) -> bool:
        """Whether four warps can multiply together, and read their right operand once for all."""
        return False

    def has_fused_multiply_add(self) -> bool:
        return True

    def fp8_operands(self) -> str | None:
        """The dtype in which it multiplies e4m3 values, or None if it has no FP8. AMD's chips
        differ in their FP8 format, and bfloat16 holds every e4m3 value exactly."""
        return "bfloat16"

    def refusal(self) -> str | None:
        """Why no tile program can run on this device."""
        return None

    def compiler(self) -> Any:
        if self.lowers:
            prover.load()  # Before the compiler imports TileLang.
        return resolve(self.compiler_class)(self)

    def build_key(self) -> object:
        """All that decides a binary, apart from its program and the source of this package."""
        return self.compiler().build_key()

    def load(self, program: Program) -> Loaded:
        """Make a program callable on torch tensors, building it at most once."""
        return Loaded(self.compiler().load(program), parameters_of(program.path))

    def profile(self, program: Program) -> Sequence[Profile]:
        return self.compiler().profile(program)


@cache
def resolve(path: str) -> Any:
    with no_fork(), PARSING:
        return pkgutil.resolve_name(path)


@cache
def parameters_of(path: str) -> tuple[str, ...]:
    """Those of the function `program` inside a factory. Tracing would tell too, but is slow."""
    inner = resolve(path).__code__.co_consts
    (code,) = (found for found in inner if getattr(found, "co_name", None) == "program")
    return code.co_varnames[: code.co_argcount]
