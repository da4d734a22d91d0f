"""Compile tile programs with nvcc, into files that `runtime/` loads."""

import re
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tilelang
from tilelang.cuda.backend import tilelang_callback_cuda_compile

from tileops.backend import Profile, Program
from tileops_cuda import resources, toolkit
from tileops_cuda.runtime import library, native
from tileops_portable.authoring.target import parameters_of
from tileops_portable.compiler import Compiler

_SIZES = {
    **{f"blockIdx.{axis}": axis for axis in "xyz"},
    **{f"threadIdx.{axis}": axis.upper() for axis in "xyz"},
    "tirx.use_dyn_shared_memory": "s",
}
_TVM_HEADERS = re.compile(r'^#include "tvm/.*"$', re.MULTILINE)
_FLAGS = "tl.device_compile_flags"
_FEW_HEADERS = Path(__file__).with_name("few_headers.h")
# nvcc itself includes <cmath> before that file, and with it the host's special functions.
FEW_HEADERS_FLAGS = shlex.join(["-D_GLIBCXX_BITS_SPECFUN_H", "-include", str(_FEW_HEADERS)])


class CudaCompiler(Compiler):
    def description(self) -> dict[str, Any]:
        return {"kind": "cuda", "arch": self.target.arch}

    def toolchain(self) -> str:
        files = Path(__file__), _FEW_HEADERS, native.FOLDER / "abi.h"
        return toolkit.release() + "".join(path.read_text() for path in files)

    def pass_configs(self) -> dict[str, Any]:
        # A program keeps to Ampere's instructions unless it asks for others. Hopper's programs name
        # theirs and their warps' roles outright, so nothing is left for the compiler to choose.
        return {
            "tl.disable_wgmma": True,
            "tl.disable_tma_lower": True,
            "tl.disable_warp_specialized": True,
            # Blackwell's 32-byte loads would fault on rows that are aligned to only 16.
            "tl.disable_vectorize_256": True,
        }

    def trace(self, program: Program) -> Any:
        signature = " ".join([program.name, *parameters_of(program.path)])
        return super().trace(program).with_attr("signature", signature)

    def lower(self, traced: Any, target: Any) -> Any:
        return tilelang.lower(traced, target, enable_host_codegen=True, enable_device_compile=False)

    def build(self, traced: Any, path: Path) -> None:
        compiled, host = self.compile(traced), path.with_suffix(".cc")
        host.write_text(_TVM_HEADERS.sub('#include "abi.h"', compiled.rt_mod.inspect_source()))
        target = tilelang.tvm.target.Target(self.description())
        with ThreadPoolExecutor(1) as beside:
            linked = beside.submit(native.compile_shared, host, path, "-O1", "-w")
            passes = self._for_nvcc(traced)
            cubin = tilelang_callback_cuda_compile(compiled.kernel_source, target, passes)
            linked.result()
        functions = [*map(_device_function, compiled.device_mod.functions.values())]
        name, *names = traced.attrs["signature"].split()
        library.append(path, library.Contents(name, names, functions), bytes(cubin))

    def inspect(self, traced: Any) -> Iterator[Profile]:
        return resources.profiles(self.compile(traced), self.target.arch, self._for_nvcc(traced))

    def _for_nvcc(self, traced: Any) -> dict[str, Any]:
        """Not among `pass_configs`: those are in a binary's key, which may hold no path."""
        passes = self.pass_configs_for(traced)
        own = passes.get(_FLAGS, [])
        flags = [own] if isinstance(own, str) else list(own)
        return {**passes, _FLAGS: [*flags, FEW_HEADERS_FLAGS]}


def _device_function(function: Any) -> library.DeviceFunction:
    attributes = function.attrs
    cluster = "ijk" if "cluster_dims" in attributes else ""
    tags = (tag for tag in attributes["tirx.kernel_launch_params"] if "cluster_dim" not in tag)
    return library.DeviceFunction(
        name=str(attributes["global_symbol"]),
        letters="".join([*map(_letter, function.params), cluster, *map(_SIZES.__getitem__, tags)]),
        overlaps=bool(attributes.get("has_cuda_pdl_sync")),
        cooperates=bool(attributes.get("use_cooperative_groups")),
    )


def _letter(parameter: Any) -> str:
    if getattr(parameter.type_annotation, "storage_scope", None) == "grid_constant":
        return "m"
    if not re.fullmatch(r"handle|bool|u?int\d+|float(32|64)", dtype := str(parameter.dtype)):
        raise TypeError(f"the number {parameter.name} is a {dtype}; pass it as a float32")
    return "f" if dtype == "float32" else "v"
