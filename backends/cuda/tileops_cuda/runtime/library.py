"""A compiled program's file, and launches of it.

The file is a shared library of host code. A zip archive follows its last byte, where the system's
loader does not look, with the cubin and a `Contents`.
"""

import ctypes
import struct
import threading
import zipfile
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from tileops.backend import Launcher, Placed
from tileops_cuda.runtime.native import dlpack_dtype, native

CUBIN, CONTENTS = "device.cubin", "contents.json"
# The types of argument in TVM's calling convention.
_NONE, _INTEGER, _FLOAT, _TENSOR = 0, 1, 3, 7
_WHOLE = -1
_libraries: dict[Path, "Library"] = {}
_loading = threading.Lock()


class DeviceFunction(msgspec.Struct):
    name: str
    letters: str
    """One for each value that the host code passes. First the parameters: `v` is passed as it is,
    `f` is a float32, and `m` a TMA descriptor. Then the sizes: `xyz` of the grid, `XYZ` of a block,
    `ijk` of a cluster, and `s` of shared memory."""
    overlaps: bool
    cooperates: bool


class Contents(msgspec.Struct):
    name: str
    parameters: list[str]
    functions: list[DeviceFunction]


def append(path: Path, contents: Contents, cubin: bytes) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        # A `ZipInfo` has a fixed date, so that equal programs are equal files.
        archive.writestr(zipfile.ZipInfo(CONTENTS), msgspec.json.encode(contents))
        archive.writestr(zipfile.ZipInfo(CUBIN), cubin)


def read(path: Path) -> tuple[Contents, bytes]:
    with zipfile.ZipFile(path) as archive:
        return msgspec.json.decode(archive.read(CONTENTS), type=Contents), archive.read(CUBIN)


class Library:
    def __init__(self, path: Path) -> None:
        self.contents, self._cubin = read(path)
        self._kernels, self._devices = None, set[int]()
        for function in self.contents.functions:
            texts = function.name.encode(), function.letters.encode()
            flags = function.overlaps, function.cooperates
            self._kernels = native().tileops_new_kernel(self._kernels, *texts, *flags)
        host = ctypes.CDLL(str(path))
        ctypes.c_void_p.in_dll(host, "__tvm_ffi__library_ctx").value = self._kernels
        self._entry = ctypes.cast(host[f"__tvm_ffi_{self.contents.name}"], ctypes.c_void_p).value

    def bind(self, device: int, arguments: Sequence[Any]) -> Launcher:
        """The launch of those arguments, as a function of the tensors that hold their views."""
        with _loading:
            if device not in self._devices:
                if failure := native().tileops_load(self._kernels, self._cubin, device):
                    raise RuntimeError(failure.decode())
                self._devices.add(device)
        words = [struct.pack("3q", self._entry, device, len(arguments)), *map(_words, arguments)]
        return native().tileops_bind(b"".join(words))


def _words(argument: Any) -> bytes:
    if argument is None:
        return struct.pack("qq", _NONE, 0)
    if isinstance(argument, Integral):
        return struct.pack("qq", _INTEGER, argument)
    if not isinstance(argument, Placed):
        return struct.pack("qd", _FLOAT, argument)
    place, view = argument
    if view.is_whole:  # With the tensor's own sizes, since a KV cache grows under one plan.
        return struct.pack("3q", _TENSOR, place, _WHOLE)
    layout = (len(view.shape), dlpack_dtype(view.dtype), view.offset, *view.shape, *view.stride)
    return struct.pack(f"{2 + len(layout)}q", _TENSOR, place, *layout)


def open_library(path: Path) -> Library:
    """The system loads a file once, so there must be one `Library` for it."""
    native()  # Outside the lock, since it may wait for the cache's.
    with _loading:
        if path not in _libraries:
            _libraries[path] = Library(path)
        return _libraries[path]
