"""The glue to TileLang: compile a tile program, cache it on disk, and load it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tilelang
import torch
import tvm_ffi

from tileops.backend import Launcher, Profile, Program, UnsupportedError
from tileops_portable import prover
from tileops_portable.authoring.target import PARSING, resolve
from tileops_portable.building import built
from tileops_portable.language import QUICK_PROVER


@dataclass(frozen=True)
class Compiler(ABC):
    """For a GPU. Its subclass names the architecture and the toolchain."""

    target: Any
    """A `Target` that has a `device_index`."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """TileLang's `target` argument."""

    @abstractmethod
    def toolchain(self) -> str:
        """The device compiler's version."""

    @abstractmethod
    def inspect(self, traced: Any) -> Iterator[Profile]:
        """Compile a traced program, and describe each of its device functions."""

    def pass_configs(self) -> dict[str, Any]:
        return {}

    def pass_configs_for(self, traced: Any) -> dict[str, Any]:
        return {**self.pass_configs(), **dict(traced.attrs.get("tilelang_pass_configs", {}))}

    def build_key(self) -> tuple[Any, ...]:
        """All that decides a binary, apart from its program."""
        device = (self.description(), self.target.shared_bytes, self.pass_configs())
        return (*device, self.toolchain(), tilelang.__version__, tvm_ffi.__version__)

    def program_key(self, traced: Any) -> str:
        # The text has no file names or line numbers, which its JSON form has.
        text = traced.script(show_meta=True)
        return repr((text, self.build_key(), Path(__file__).read_text()))

    def load(self, program: Program) -> Launcher:
        # The bare function: TileLang's own adapter would add 4 µs to every call.
        return _on_device(self.target.device_index, self.library(program)[program.name])

    def library(self, program: Program) -> Any:
        return _library(self.target, program)

    def profile(self, program: Program) -> Sequence[Profile]:
        """A cached library has none of the compiler's reports, so this compiles again."""
        return list(self.inspect(self.trace(program)))

    def build(self, traced: Any, path: Path) -> None:
        """Write a library that exports a traced program."""
        self.export(self.compile(traced), path)

    def export(self, compiled: Any, path: Path) -> None:
        compiled.rt_mod.export_library(str(path))

    def trace(self, program: Program) -> Any:
        with PARSING:
            traced = resolve(program.path)(**dict(program.static))
        return traced.with_attr("global_symbol", program.name)

    def lower(self, traced: Any, target: Any) -> Any:
        # Not tilelang.compile, which keeps a cache of its own and logs to the standard output.
        return tilelang.lower(traced, target, enable_host_codegen=True, enable_device_compile=True)

    def compile(self, traced: Any) -> Any:
        """Build a traced program's host and device code. Needs no device."""
        names = [buffer.name for buffer in traced.buffer_map.values()]
        # TileLang renames a buffer after any variable that holds it, and binds shapes by name.
        assert len(set(names)) == len(names), f"two tensors share a name: {names}"
        configs = self.pass_configs_for(traced)
        target = tilelang.tvm.target.Target(self.description())
        with (
            tilelang.tvm.transform.PassContext(opt_level=3, config=configs),
            target,
            prover.giving_up(QUICK_PROVER.items() <= configs.items()),
        ):
            compiled = self.lower(traced, target)
        for name, needed in dynamic_shared_bytes(compiled).items():
            # TileLang compiles an oversized block without a word, and the launch then fails.
            if needed > self.target.shared_bytes:
                raise UnsupportedError(
                    f"{name} needs {needed} bytes of shared memory "
                    f"in this configuration, and the device has {self.target.shared_bytes}"
                )
        return compiled


def dynamic_shared_bytes(compiled: Any) -> dict[str, int]:
    """What the launch of each device function asks for, by its name."""
    attributes = [function.attrs for function in compiled.device_mod.functions.values()]
    return {str(a["global_symbol"]): int(a.get("dyn_shared_memory_buf", 0)) for a in attributes}


def _on_device(index: int | None, function: Launcher) -> Launcher:
    """A TileLang launch makes its tensors' device current, and does not switch back. With no
    index, the machine has only one."""
    if index is None:
        return function

    def launch(*arguments: Any) -> None:
        with torch.cuda.device(index):
            function(*arguments)

    return launch


@cache
def _library(target: Any, program: Program) -> Any:
    return built(target, program, tvm_ffi.load_module)
