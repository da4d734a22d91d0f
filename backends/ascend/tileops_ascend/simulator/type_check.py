"""Check generated source against the chip's instruction templates, which the simulator replaces.

They refuse dtypes, shapes and layouts that the chip lacks, as they would under CANN's compiler.
"""

import re
import subprocess

from tileops_ascend.simulator.layout import Toolchain

# `chip.h` stands for the headers, and the syntax for a launch is CANN's own.
_LEFT_OUT = re.compile(r"#include .*|<<<.*>>>")


def type_check(source: str) -> None:
    toolchain = Toolchain()
    header = str(toolchain.runtime / "chip.h")
    command = [*toolchain.chip_cxx, "-fsyntax-only", "-include", header, "-x", "c++", "-"]
    text = _LEFT_OUT.sub("", source)
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the chip's instructions refuse the program:\n{done.stderr[:6000]}")
