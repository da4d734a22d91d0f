"""What the NPU and the simulator share: the kernel cache, and the C call that starts a program."""

import ctypes
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileops.backend import Loaded, Profile, Program, cached_build

_C_TYPES: dict[str, Any] = {
    "uint8_t *": ctypes.c_void_p,
    "int64_t": ctypes.c_int64,
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
}


class Library:
    """A compiled program. It describes its own parameters, so a cached one needs no compiler."""

    def __init__(self, path: Path) -> None:
        self.handle = ctypes.CDLL(str(path))
        self.handle.describe.restype = ctypes.c_char_p
        description = json.loads(self.handle.describe())
        self.name: str = description["name"]
        self.parameters: dict[str, str] = description["parameters"]
        """Their C types, in order. The stream follows them."""
        self.workspaces: dict[str, int] = description["workspaces"]
        """The bytes that each needs for one block."""
        self.call = self.handle.call
        self.call.argtypes = [*(_C_TYPES[t] for t in self.parameters.values()), ctypes.c_void_p]
        self.call.restype = None


class Target(ABC):
    """Where programs run."""

    def __init__(self) -> None:
        self._libraries: dict[Program, Library] = {}

    @abstractmethod
    def cores(self, device: torch.device) -> int:
        """The number of cube cores, which is every program's grid."""

    @abstractmethod
    def toolchain(self) -> str:
        """All that decides a library's content, apart from this package's source."""

    @abstractmethod
    def compile(self, program: str, static: Mapping[str, Any], library: Path) -> None: ...

    @abstractmethod
    def run(
        self, library: Library, arguments: Sequence[Any], tensors: Mapping[str, Tensor]
    ) -> None:
        """Make the call. `tensors` are those that the arguments point to."""

    def has_rules(self) -> bool:
        return False

    def profile(self, program: Program) -> Sequence[Profile]:
        return ()

    def load(self, program: Program) -> Loaded:
        return Loaded(partial(self.launch, self.library(program)))

    def library(self, program: Program) -> Library:
        """Compile it, or find it in the cache."""
        if program not in self._libraries:
            key = f"{program} {self.toolchain()} {source_digest(program.path)}"
            build = partial(self.compile, program.path, dict(program.static))
            self._libraries[program] = cached_build(key, ".so", build, Library)
        return self._libraries[program]

    def launch(self, library: Library, /, **values: Any) -> None:
        """Run a program on its parameters, given by name. The grid and workspaces are added."""
        device = next(value.device for value in values.values() if isinstance(value, Tensor))
        cores = values["cores"] = self.cores(device)
        for name, size in library.workspaces.items():
            values[name] = torch.empty(cores * size, dtype=torch.uint8, device=device)
        if values.keys() != library.parameters.keys():
            odd = sorted(values.keys() ^ library.parameters.keys())
            raise TypeError(f"{library.name} and its launcher disagree about {', '.join(odd)}")
        tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        arguments = [
            tensors[name].data_ptr() if name in tensors else values[name]
            for name in library.parameters
        ]
        self.run(library, arguments, tensors)


@cache
def source_digest(path: str) -> str:
    """Of all that the program at `path` is made from. It uses no other family's programs."""
    package, family = Path(__file__).parent, path.split(".")[1]
    folders = (package / family / "programs", package / "authoring", package / "simulator")
    files = (file for folder in folders for file in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
