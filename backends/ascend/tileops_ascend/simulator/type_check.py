"""Check generated source against the chip's instruction templates, which the simulator replaces.

They refuse dtypes, shapes and layouts that the chip lacks, as they would under CANN's compiler.
"""

import re
import subprocess
from pathlib import Path

from tileops_ascend.simulator.layout import Toolchain

_FLAGS = "-std=c++23 -w -fsyntax-only -fmax-errors=3 -D__DAV_C220_VEC__ -D__DAV_C220_CUBE__"
# CANN's own headers, and its syntax for a launch.
_ONLY_IN_CANN = re.compile(r'#include (?:"acl/|<runtime/).*|<<<.*>>>')


def type_check(source: str) -> None:
    declarations = str(Path(__file__).with_name("chip.h"))
    command = [*Toolchain().cxx_with(_FLAGS), "-include", declarations, "-x", "c++", "-"]
    text = _ONLY_IN_CANN.sub("", source)
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the chip's instructions refuse the program:\n{done.stderr[:6000]}")
