"""Compile tile programs for AMD Instinct GPUs."""

import hashlib
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tilelang import tvm
from tilelang.contrib import hip_resource_info
from tilelang.contrib.rocm import find_hipcc

from tileops.backend import Profile, Program
from tileops_hip import lowering
from tileops_hip.target import WAVE
from tileops_portable.compiler import Compiler, dynamic_shared_bytes

INCLUDE = Path(__file__).with_name("include")


class HipCompiler(Compiler):
    def description(self) -> dict[str, Any]:
        return {"kind": "hip", "mcpu": self.target.chip, "thread_warp_size": WAVE}

    def toolchain(self) -> str:
        return version_of(find_hipcc()) + plugin_digest()

    def pass_configs(self) -> dict[str, Any]:
        return {
            # CDNA's direct loads to LDS cannot write a swizzled tile.
            "tl.enable_async_copy": False,
            # LLVM 20 crashes on what its loop vectoriser makes of the indexer.
            "tl.device_compile_flags": [shlex.quote(f"-I{INCLUDE}"), "-fno-vectorize"],
        }

    def build(self, traced: Any, path: Path) -> None:
        with lowering.without_idle_warnings():
            super().build(traced, path)

    def inspect(self, traced: Any) -> Iterator[Profile]:
        hip_resource_info.reset_recorder()
        compiled = self.compile(traced)
        reports = hip_resource_info.pop_recorded()
        for name, shared in dynamic_shared_bytes(compiled).items():
            if name not in reports:  # The emulator's compiler is the host's.
                yield Profile(name=name, source=compiled.kernel_source, shared_bytes=shared)
                continue
            report = reports[name]
            yield Profile(
                name=name,
                source=compiled.kernel_source,
                registers=report.n_regs + int(report.extra["AGPRs"]),
                spilled_bytes=report.scratch_bytes,
                shared_bytes=shared + int(report.extra["LDS Size [bytes/block]"]),
                remarks=[", ".join(f"{key}: {value}" for key, value in report.extra.items())],
            )

    def trace(self, program: Program) -> Any:
        with tvm.target.Target(self.description()):  # Programs ask it for the wave's size.
            return super().trace(program)

    def profile(self, program: Program) -> Sequence[Profile]:
        with lowering.without_idle_warnings():
            return super().profile(program)

    def lower(self, traced: Any, target: Any) -> Any:
        return lowering.lower(traced, target, with_code_object=True)


@cache
def version_of(compiler: str) -> str:
    return subprocess.check_output([compiler, "--version"], text=True, stderr=subprocess.DEVNULL)


@cache
def plugin_digest() -> str:
    """This package's repairs and headers are part of every kernel."""
    paths = sorted(p for p in INCLUDE.parent.rglob("*") if p.suffix in (".py", ".h", ".hpp", ".cc"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
