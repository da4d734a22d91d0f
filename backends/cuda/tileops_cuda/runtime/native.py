"""Build and load `native.c`."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from tileops.backend import BackendUnavailableError, cached_build, describe_tensors_with, no_fork
from tileops_cuda import bundles, toolkit

Opened = TypeVar("Opened")
FOLDER = Path(__file__).parent
DRIVER_FUNCTIONS = (
    "cuGetErrorString",
    "cuDevicePrimaryCtxRetain",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuFuncSetAttribute",
    "cuTensorMapEncodeTiled",
    "cuLaunchKernelEx",
)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result's type, and then the arguments'.
    "tileops_start": (py_object, c_void_p, c_void_p, py_object, py_object),
    "tileops_new_kernel": (c_void_p, c_void_p, c_char_p, c_char_p, c_int, c_int),
    "tileops_load": (c_char_p, c_void_p, c_char_p, c_int),
    "tileops_bind": (py_object, py_object),
    "tileops_dtype": (c_int64, py_object),
}


def compile_shared(source: Path, path: Path, *options: str) -> None:
    """The result needs only the oldest parts of the C library, so that it can travel."""
    common = ["-shared", "-fPIC", "-s", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    command = ["g++", *common, "-Wl,--as-needed", f"-I{FOLDER}", *options, source, "-o", path]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"g++ cannot build {source.name}:\n{done.stderr[-2000:]}")


def built(open_file: Callable[[Path], Opened]) -> Opened:
    def build(path: Path) -> None:
        compile_shared(FOLDER / "native.c", path, "-xc", "-O2", f"-I{toolkit.include_folder()}")

    sources = [(FOLDER / name).read_text() for name in ("native.c", "driver.h", "abi.h")]
    return cached_build(repr((platform.machine(), sources)), ".so", build, open_file, counted=False)


@cache
@no_fork()
def native() -> Any:
    """From a bundle, or else from the cache. Programs find their three functions in it by name."""
    bundled = bundles.find(bundles.installed(), bundles.RUNTIME)
    if not bundled and (missing := toolkit.missing_nvcc() or toolkit.missing_host_compiler()):
        raise BackendUnavailableError(f"no installed bundle has an intact runtime, and {missing}")
    library = _open(bundled) if bundled else built(_open)
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    driver = ctypes.CDLL("libcuda.so.1")
    addresses = [ctypes.cast(driver[name], c_void_p) for name in DRIVER_FUNCTIONS]
    functions = (c_void_p * len(addresses))(*addresses)
    plain = torch.Tensor, torch.nn.Parameter
    describe_tensors_with(library.tileops_start(functions, _exchange_table(), *plain))
    return library


def _open(path: Path) -> ctypes.PyDLL:
    return ctypes.PyDLL(str(path), os.RTLD_GLOBAL)


def _exchange_table() -> int:
    pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)
    capsule = torch.Tensor.__dlpack_c_exchange_api__
    return pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")


@cache
def dlpack_dtype(dtype: torch.dtype) -> int:
    return native().tileops_dtype(torch.empty(0, dtype=dtype, device="cpu"))
