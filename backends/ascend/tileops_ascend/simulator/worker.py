"""The script that runs under qemu: it answers each line of JSON with a lowered program."""

import json
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock


def _prepare_imports() -> None:
    # The fork imports these, and lowering uses none of them.
    adapter = "tilelang.jit.adapter.cython"
    for name in ("torch", "torch.utils", "torch.utils.dlpack", adapter, f"{adapter}.adapter"):
        sys.modules[name] = MagicMock()
    # One pass asks whether an NPU is present, and the source must be the one that an NPU gets.
    sys.modules["torch"].npu.is_available.return_value = True
    # The programs need only TileLang, but their package's __init__ needs PyTorch.
    package = sys.modules["tileops_ascend"] = ModuleType("tileops_ascend")
    package.__path__ = [str(Path(__file__).parents[1])]


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The compiler prints.
    _prepare_imports()
    from tileops_ascend.authoring.lowering import lower

    for line in sys.stdin:
        try:
            reply = {"source": lower(**json.loads(line))}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
