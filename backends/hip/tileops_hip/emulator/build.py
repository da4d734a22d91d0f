"""Build a lowered program against the emulator, with g++."""

import ctypes
import json
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import tilelang
from tvm_ffi import libinfo

from tileops.backend import cached_build
from tileops_hip.compiler import INCLUDE, plugin_digest, version_of

_HERE = Path(__file__).parent
# TileLang asks for these too, and hip_runtime.h holds all that it needs of them.
_EMPTY_HEADERS = ("amd_detail/amd_warp_functions.h", "hip_bf16.h", "hip_fp16.h", "hip_bfloat16.h")
_FLAGS = "-shared -fPIC -pipe -w -fno-strict-aliasing -ffp-contract=off -fmax-errors=3"
_DYNAMIC_LDS = re.compile(r"extern __shared__ __align__\(\d+\) (\w+) (\w+)\[\];")
_ON_ROCM = re.compile(r"(?<=\.device\.device_type\) == )10\b")


@cache
def load_machine() -> ctypes.CDLL:
    """Every kernel's library finds its symbols."""

    def build(path: Path) -> None:
        # The fibres switch stacks, which a shadow stack would not allow.
        source = ("-O3", "-std=c++17", "-fcf-protection=none", _HERE / "machine.cc")
        _gxx(*source, "-o", path)

    key = repr((__name__, plugin_digest(), version_of("g++")))
    return cached_build(key, ".so", build, lambda path: ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL))


def build_library(compiled: Any, source: str, path: Path) -> None:
    """`source` holds the kernels, which `compiled` launches. Beside the launcher, the library
    exports `description()`: JSON of that source and of each kernel's dynamic LDS."""
    kernels = {str(f.attrs["global_symbol"]): f for f in compiled.device_mod.functions.values()}
    lds = {name: int(f.attrs.get("dyn_shared_memory_buf", 0)) for name, f in kernels.items()}
    description = json.dumps({"source": source, "dynamic_lds": lds})
    on_cpu = _DYNAMIC_LDS.sub(r"\1 *const \2 = (\1 *)tileops_emulator::dynamic_lds;", source)
    with tempfile.TemporaryDirectory(prefix="tileops-") as name:
        folder = Path(name)
        for header in _EMPTY_HEADERS:
            (folder / "hip" / header).parent.mkdir(parents=True, exist_ok=True)
            (folder / "hip" / header).touch()
        (folder / "kernels.cc").write_text(
            f'{on_cpu}\n#include "exports.h"\n'
            f"const tileops_emulator::Kernel library_kernels[] = "
            f"{{{''.join(_entry(*kernel) for kernel in kernels.items())} {{}}}};\n"
            f'const char library_description[] = R"json({description})json";\n'
        )
        (folder / "launcher.c").write_text(
            '#pragma GCC optimize("O0")\n'
            "#define TVMBackendGetFuncFromEnv emulated_find\n"
            "#define TVMFFIFunctionCall emulated_call\n"
            + _ON_ROCM.sub("kDLCPU", compiled.rt_mod.inspect_source())
        )
        tvm_headers = Path(tilelang.__path__[0], "3rdparty/tvm/include")
        headers = (folder, _HERE, INCLUDE, tilelang.env.TILELANG_TEMPLATE_PATH, tvm_headers)
        sources = (folder / "kernels.cc", "-x", "c", folder / "launcher.c")
        _gxx("-O1", "-std=c++17", *(f"-I{h}" for h in headers), *sources, "-o", path)


def _entry(name: str, kernel: Any) -> str:
    count = len(kernel.params)
    arguments = ", ".join(f"tileops_emulator::Argument{{a[{i}]}}" for i in range(count))
    sizes = ", ".join(f'"{tag}"' for tag in kernel.attrs["tirx.kernel_launch_params"])
    return f'{{"{name}", [](const TVMFFIAny *a) {{ {name}({arguments}); }}, {count}, {{{sizes}}}}},'


def _gxx(*arguments: str | Path) -> None:
    headers = (f"-I{folder}" for folder in libinfo.include_paths())
    command = ("g++", *_FLAGS.split(), "-Wl,-Bsymbolic", *headers, *arguments)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"g++ could not build for the emulator:\n{done.stderr}")
