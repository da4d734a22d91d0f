"""Ask ptxas what a compiled program uses. It needs nvcc alone."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilelang.contrib import nvcc
from tilelang.contrib.cc import get_cplus_compiler

from tileops.backend import Profile
from tileops_portable.compiler import dynamic_shared_bytes


def profiles(compiled: Any, arch: str, passes: Mapping[str, Any]) -> Iterator[Profile]:
    report = _report(compiled.kernel_source, arch, passes)
    sections = re.split(r"Compiling entry function '(\w+)'", report)
    usages = dict(zip(sections[1::2], sections[2::2], strict=True))
    for name, dynamic in dynamic_shared_bytes(compiled).items():
        usage = usages[name]
        static = re.search(r"(\d+) bytes smem", usage)
        spills = re.findall(r"[1-9]\d* bytes spill stores.*", usage)
        warnings = re.findall(rf"Potential Performance Loss: (.*'{name}')", report)
        yield Profile(
            name=name,
            source=compiled.kernel_source,
            registers=int(re.findall(r"Used (\d+) registers", usage)[0]),
            spilled_bytes=int(re.findall(r"(\d+) bytes stack frame", usage)[0]),
            shared_bytes=dynamic + (int(static[1]) if static else 0),
            remarks=spills + warnings,
        )


def _report(source: str, arch: str, passes: Mapping[str, Any]) -> str:
    """TileLang discards nvcc's output, so this repeats its command."""
    options = nvcc.default_compile_options(passes.get("tl.device_compile_flags"))
    if passes.get("tl.enable_fast_math"):
        options.append("--use_fast_math")
    if (level := passes.get("tl.ptxas_register_usage_level")) is not None:
        options.append(f"--ptxas-options=--register-usage-level={int(level)}")
    compiler = [nvcc.get_nvcc_compiler(), f"-ccbin={get_cplus_compiler()}", f"-arch={arch}", "-O3"]
    with tempfile.TemporaryDirectory(prefix="tileops-") as scratch:
        Path(scratch, "kernel.cu").write_text(source)
        command = [*compiler, *options, "--cubin", "-lineinfo", "--resource-usage", "kernel.cu"]
        return subprocess.check_output(command, cwd=scratch, stderr=subprocess.STDOUT, text=True)
