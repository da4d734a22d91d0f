"""The glue to TileLang: compile a tile program, cache it on disk, and load it."""

import hashlib
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tilelang
import torch
import tvm_ffi

from tileops.backend import Launcher, Profile, UnsupportedError, cached_build, no_fork
from tileops_portable.target import ProgramFactory, Target

_Static = tuple[tuple[str, Any], ...]
_loaded: ContextVar[list[tuple[ProgramFactory, _Static]]] = ContextVar("loaded")


@dataclass(frozen=True)
class CompiledTarget(Target):
    """A GPU. Its subclass names the architecture and the toolchain."""

    @abstractmethod
    def description(self) -> dict[str, Any]:
        """TileLang's `target` argument."""

    @abstractmethod
    def toolchain(self) -> str:
        """The device compiler's version."""

    @abstractmethod
    def inspect(self, program: Any) -> Iterator[Profile]:
        """Compile a traced program, and describe each of its device functions."""

    def pass_configs(self) -> dict[str, Any]:
        return {}

    def pass_configs_for(self, program: Any) -> dict[str, Any]:
        return {**self.pass_configs(), **dict(program.attrs.get("tilelang_pass_configs", {}))}

    def build_key(self) -> tuple[Any, ...]:
        """All that decides a binary, apart from its program."""
        device = (self.description(), self.shared_bytes, self.pass_configs(), self.toolchain())
        return (*device, tilelang.__version__, tvm_ffi.__version__)

    def program_key(self, program: Any) -> str:
        # The text has no file names or line numbers, which its JSON form has.
        text = program.script(show_meta=True)
        return repr((text, self.build_key(), Path(__file__).read_text()))

    def load(self, factory: ProgramFactory, **static: Any) -> Launcher:
        # The bare function: TileLang's own adapter would add 4 µs to every call.
        function: Launcher = self.library(factory, **static)[factory.__name__]
        return function

    def library(self, factory: ProgramFactory, **static: Any) -> Any:
        variant = factory, tuple(sorted(static.items()))
        _loaded.get([]).append(variant)
        return _library(self, *variant)

    def profile(self, loading: Callable[[], object]) -> Sequence[Profile]:
        variants: list[tuple[ProgramFactory, _Static]] = []
        token = _loaded.set(variants)
        try:
            loading()
        finally:
            _loaded.reset(token)
        # A cached library has none of the compiler's reports, so each is compiled again.
        programs = [
            self.trace(factory, dict(static)) for factory, static in dict.fromkeys(variants)
        ]
        return [profile for program in programs for profile in self.inspect(program)]

    def build(self, program: Any, path: Path) -> None:
        """Write a library that exports a traced program."""
        self.export(self.compile(program), path)

    def export(self, compiled: Any, path: Path) -> None:
        compiled.rt_mod.export_library(str(path))

    def trace(self, factory: ProgramFactory, static: dict[str, Any]) -> Any:
        return factory(**static).with_attr("global_symbol", factory.__name__)

    def lower(self, program: Any, target: Any) -> Any:
        # Not tilelang.compile, which keeps a cache of its own and logs to the standard output.
        return tilelang.lower(program, target, enable_host_codegen=True, enable_device_compile=True)

    def compile(self, program: Any) -> Any:
        """Build a traced program's host and device code. Needs no device."""
        names = [buffer.name for buffer in program.buffer_map.values()]
        # TileLang renames a buffer after any variable that holds it, and binds shapes by name.
        assert len(set(names)) == len(names), f"two tensors share a name: {names}"
        configs = self.pass_configs_for(program)
        target = tilelang.tvm.target.Target(self.description())
        with tilelang.tvm.transform.PassContext(opt_level=3, config=configs), target:
            compiled = self.lower(program, target)
        for name, needed in dynamic_shared_bytes(compiled).items():
            # TileLang compiles an oversized block without a word, and the launch then fails.
            if needed > self.shared_bytes:
                raise UnsupportedError(
                    f"{name} needs {needed} bytes of shared memory "
                    f"in this configuration, and the device has {self.shared_bytes}"
                )
        return compiled


def dynamic_shared_bytes(compiled: Any) -> dict[str, int]:
    """What the launch of each device function asks for, by its name."""
    attributes = [function.attrs for function in compiled.device_mod.functions.values()]
    return {str(a["global_symbol"]): int(a.get("dyn_shared_memory_buf", 0)) for a in attributes}


def on_device(index: int | None, program: Launcher) -> Launcher:
    """A TileLang launch makes its tensors' device current, and does not switch back. With no
    index, the machine has only one."""
    if index is None:
        return program

    def launch(*arguments: Any) -> None:
        with torch.cuda.device(index):
            program(*arguments)

    return launch


@cache
@no_fork()
def _library(target: CompiledTarget, factory: ProgramFactory, static: _Static) -> Any:
    """A binary is keyed on its traced program. An index from the source saves tracing it again."""
    traced = cache(lambda: target.trace(factory, dict(static)))
    packages = sorted({__package__, factory.__module__.partition(".")[0]})
    source = (factory.__module__, factory.__name__, static, [*map(_source_digest, packages)])
    return cached_build(
        repr((source, target.build_key())),
        ".so",
        lambda path: target.build(traced(), path),
        tvm_ffi.load_module,
        exact_key=lambda: target.program_key(traced()),
    )


@cache
def _source_digest(package: str) -> str:
    """Programs share macros across files, so any edit to the package makes a new key."""
    digest = hashlib.sha256()
    for path in sorted(Path(sys.modules[package].__path__[0]).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
