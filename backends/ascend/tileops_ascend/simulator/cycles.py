"""How busy each pipe would be, by the cost model in the compiler's wheel. Nothing is measured.

It adds up each instruction's own cycles, so it knows nothing of waits, the scalar unit or L2.
"""

import ctypes
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from tileops_ascend.simulator.compiler import lower
from tileops_ascend.simulator.layout import Toolchain
from tileops_ascend.simulator.target import SIMULATOR, Simulator, build
from tileops_ascend.target import Library

Launches = list[tuple[str, Counter[str]]]
"""Each program's name, and the cycles of each pipe in its first block."""

_CORES = 24
_PIPES = {
    "cube": {"TLOAD": "cube MTE2", "TFILLPAD": "cube MTE2", "TEXTRACT": "MTE1", "TSTORE": "FIX"},
    "vector": {"TLOAD": "vector MTE2", "TSTORE": "MTE3"},
}
_ARITHMETIC = {"cube": "M", "vector": "V"}


class _Model(Simulator):
    def __init__(self) -> None:
        super().__init__(_CORES)
        self.launches: Launches = []

    def toolchain(self) -> str:
        return f"{super().toolchain()} cycles"

    def compile(self, program: str, static: Mapping[str, Any], library: Path) -> None:
        source, toolchain = lower(program, static), Toolchain()
        if ".GetValue(" in source or "TSELS(" in source:
            raise ValueError(f"{program} needs on-chip memory, which the cost model lacks")
        headers = (f"--include={toolchain.runtime / name}" for name in ("chip.h", "cycles.h"))
        build(source, library, [*toolchain.chip_cxx, *headers])

    def run(
        self, library: Library, arguments: Sequence[Any], tensors: Mapping[str, Tensor]
    ) -> None:
        library.call(*arguments, None)
        library.handle.machine_cycles.restype = ctypes.c_char_p
        pipes = Counter[str]()
        for line in library.handle.machine_cycles().decode().splitlines():
            core, instruction, cycles = line.split()
            pipes[_PIPES[core].get(instruction, _ARITHMETIC[core])] += int(cycles)
        self.launches.append((library.name, +pipes))


@contextmanager
def modelled() -> Iterator[Launches]:
    """Time the block's calls on `ascend-sim`, and do not run them: their outputs are garbage."""
    SIMULATOR.stand_in = model = _Model()
    try:
        yield model.launches
    finally:
        SIMULATOR.stand_in = None
