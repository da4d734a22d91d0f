"""Say what this machine lacks for the `ascend` backend, without importing TileLang."""

import os
import re
import shutil
from importlib import import_module, metadata
from importlib.util import find_spec

import torch

from tileops_ascend import fork

# The plain Ascend910B, with no number after it, is an older chip with another core.
_ATLAS_A2_OR_A3 = re.compile(r"Ascend910(B\d|_93\d\d)")
# Huawei's table pairs PyTorch 2.10 and later with no older CANN.
_CANN = "CANN 9.1"


def probe() -> str | None:
    missing = [reason for check in (_torch_npu, _cann) if (reason := check())]
    missing += fork.lacks()
    # Without CANN, importing torch_npu fails or breaks PyTorch, so the device comes last.
    return ". ".join(missing) or _device()


def devices() -> list[str]:
    npu = import_module("torch_npu").npu
    return [npu.get_device_name(index) for index in range(npu.device_count())]


def _torch_npu() -> str | None:
    release = ".".join(torch.__version__.split(".")[:2])
    install = f'run pip install "torch-npu=={release}.*" after CANN'
    if find_spec("torch_npu") is None:
        return f"torch_npu is not installed; {install}"
    for found in metadata.distributions(name="torch-npu"):
        if not found.version.startswith(f"{release}."):
            return f"torch_npu {found.version} is not for PyTorch {release}; {install}"
    return None


def _cann() -> str | None:
    if not os.path.isdir(os.environ.get("ASCEND_HOME_PATH", "")):
        return (
            "CANN is not set up (ASCEND_HOME_PATH names no folder); "
            f"install {_CANN} and source its set_env.sh"
        )
    if shutil.which("bisheng") is None:
        return "CANN's compiler, bisheng, is not on PATH; source the toolkit's set_env.sh"
    return None


def _device() -> str | None:
    chips = devices()
    if not chips:
        return "no NPU is visible; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES"
    if not any(_ATLAS_A2_OR_A3.match(chip) for chip in chips):
        return f"the chip {chips[0]} is not supported; use a 910B (Atlas A2) or a 910_93 (A3)"
    return None
