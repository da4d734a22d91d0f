"""AMD Instinct GPUs as targets of tile programs."""

import hashlib
import shlex
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tilelang import tvm
from tilelang.contrib import hip_resource_info
from tilelang.contrib.rocm import find_hipcc

from tileops.backend import Launcher, Profile
from tileops_hip import _lowering
from tileops_hip._probe import LDS_BYTES, chip_of
from tileops_portable.compiler import CompiledTarget, dynamic_shared_bytes, on_device
from tileops_portable.gemm.program import tiled_gemm
from tileops_portable.language import QUICK_PROVER
from tileops_portable.target import ProgramFactory

WAVE = 64
INCLUDE = Path(__file__).with_name("include")


@dataclass(frozen=True)
class HipTarget(CompiledTarget):
    chip: str
    device_index: int | None = None
    """The device to make current for each launch; None on a machine that has only one."""

    def description(self) -> dict[str, Any]:
        return {"kind": "hip", "mcpu": self.chip, "thread_warp_size": WAVE}

    def toolchain(self) -> str:
        return version_of(find_hipcc()) + plugin_digest()

    def pass_configs(self) -> dict[str, Any]:
        return {
            # CDNA's direct loads to LDS cannot write a swizzled tile.
            "tl.enable_async_copy": False,
            # LLVM 20 crashes on what its loop vectoriser makes of the indexer.
            "tl.device_compile_flags": [shlex.quote(f"-I{INCLUDE}"), "-fno-vectorize"],
        }

    def refusal(self) -> str | None:
        if self.chip not in LDS_BYTES:
            return f"it needs one of {', '.join(LDS_BYTES)}, and the device is {self.chip}"
        return None

    def build(self, program: Any, path: Path) -> None:
        with _lowering.without_idle_warnings():
            super().build(program, path)

    def profile(self, loading: Callable[[], object]) -> Sequence[Profile]:
        with _lowering.without_idle_warnings():
            return super().profile(loading)

    def inspect(self, program: Any) -> Iterator[Profile]:
        hip_resource_info.reset_recorder()
        compiled = self.compile(program)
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

    def trace(self, factory: ProgramFactory, static: dict[str, Any]) -> Any:
        with tvm.target.Target(self.description()):  # Programs ask it for the wave's size.
            program = super().trace(factory, static)
        if factory is tiled_gemm:  # Three times as quick to lower. Reductions need the prover.
            return program.with_attr("tilelang_pass_configs", QUICK_PROVER)
        return program

    def lower(self, program: Any, target: Any) -> Any:
        return _lowering.lower(program, target, with_code_object=True)

    def load(self, factory: ProgramFactory, **static: Any) -> Launcher:
        return on_device(self.device_index, super().load(factory, **static))


@cache
def target_of(device: torch.device) -> HipTarget:
    card = torch.cuda.get_device_properties(device)
    return HipTarget(
        processors=card.multi_processor_count,
        shared_bytes=LDS_BYTES.get(chip_of(card), 0),
        chip=chip_of(card),
        device_index=device.index if torch.cuda.device_count() > 1 else None,
    )


@cache
def version_of(compiler: str) -> str:
    return subprocess.check_output([compiler, "--version"], text=True, stderr=subprocess.DEVNULL)


@cache
def plugin_digest() -> str:
    """This package's repairs and headers are part of every kernel."""
    paths = sorted(p for p in INCLUDE.parent.rglob("*") if p.suffix in (".py", ".h", ".hpp", ".cc"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
