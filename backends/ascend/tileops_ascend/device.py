"""Compile with the fork's JIT, and launch on torch_npu's current stream."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileops_ascend import fork
from tileops_ascend.target import Library, Target

# NCHW, NHWC, ND and NCDHW: torch_npu's formats in which a tensor lies as its strides say.
_PLAIN_FORMATS = {0, 1, 2, 30}


class NPU(Target):
    def __init__(self) -> None:
        super().__init__()
        torch_npu = import_module("torch_npu")
        self._npu, self._format_of = torch_npu.npu, torch_npu.get_npu_format
        self._cores: dict[torch.device, int] = {}

    def cores(self, device: torch.device) -> int:
        if device not in self._cores:
            self._cores[device] = self._npu.get_device_properties(device).cube_core_num
        return self._cores[device]

    def toolchain(self) -> str:
        # CANN is upgraded in place, or by moving a link, and either changes its compiler's file.
        bisheng = Path(shutil.which("bisheng") or "").resolve()
        built = bisheng.stat()
        switches = [os.environ.get(name) for name in ("TL_ROOT", "TL_RUN_MODE", "TL_PTO_DEBUG")]
        return f"{fork.identity()} {bisheng} {built.st_size} {built.st_mtime_ns} {switches}"

    def compile(self, program: str, static: Mapping[str, Any], library: Path) -> None:
        """The two steps of `tilelang.compile`. Its launcher is left out: it refuses views, and
        cuts integers to 32 bits."""
        from tilelang.jit.adapter.libgen import LibraryGenerator

        from tileops_ascend.authoring.lowering import PLATFORM, lower

        generator = LibraryGenerator("pto", PLATFORM)
        generator.update_lib_code(lower(program, static))
        generator.compile_lib()
        shutil.move(generator.get_lib_path(), library)
        os.remove(generator.get_source_path())

    def run(
        self, library: Library, arguments: Sequence[Any], tensors: Mapping[str, Tensor]
    ) -> None:
        for name, tensor in tensors.items():
            if tensor.dim() > 1 and self._format_of(tensor) not in _PLAIN_FORMATS:
                raise ValueError(
                    f"{name} is in the NPU's private format {self._format_of(tensor)}; "
                    "convert it with torch_npu.npu_format_cast(tensor, 2)"
                )
        device = next(iter(tensors.values())).device
        with self._npu.device(device):
            # torch_npu queues its own operators on a thread. Reading `npu_stream` waits until
            # they have reached the stream, so it must be read afresh, after every copy.
            library.call(*arguments, self._npu.current_stream(device).npu_stream)


@cache
def npu() -> NPU:
    """Made at its first use, which imports torch_npu."""
    return NPU()
