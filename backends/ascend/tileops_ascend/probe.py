"""Say what this machine lacks for the `ascend` backend, without importing TileLang."""

import os
import re
import shutil
from importlib import import_module, metadata
from importlib.util import find_spec

import torch

# The plain Ascend910B, with no number after it, is an older chip with another core.
_ATLAS_A2 = re.compile(r"Ascend910B\d")


def probe() -> str | None:
    missing = [reason for check in (_torch_npu, _cann, _compiler) if (reason := check())]
    # Without CANN, importing torch_npu fails or breaks PyTorch, so the device comes last.
    return ". ".join(missing) or _device()


def devices() -> list[str]:
    npu = import_module("torch_npu").npu
    return [npu.get_device_name(index) for index in range(npu.device_count())]


def _torch_npu() -> str | None:
    if find_spec("torch_npu") is None:
        release = ".".join(torch.__version__.split(".")[:2])
        return f'torch_npu is not installed; run pip install "torch-npu=={release}.*" after CANN'
    return None


def _cann() -> str | None:
    if not os.path.isdir(os.environ.get("ASCEND_HOME_PATH", "")):
        return (
            "CANN is not set up (ASCEND_HOME_PATH names no folder); "
            "install CANN 8.3 or later and source its set_env.sh"
        )
    if shutil.which("bisheng") is None:
        return "CANN's compiler, bisheng, is not on PATH; source the toolkit's set_env.sh"
    return None


def _compiler() -> str | None:
    if _is_installed("tilelang"):
        return (
            "mainline TileLang is installed, and tilelang-ascend needs its import name; "
            "use an environment without tilelang, tileops-cuda and tileops-hip"
        )
    if not _is_installed("tilelang-ascend"):
        return (
            "tilelang-ascend is not installed; run pip install tilelang-ascend==0.1.4, "
            "which needs aarch64 and Python 3.11"
        )
    return None


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


def _device() -> str | None:
    chips = devices()
    if not chips:
        return "no NPU is visible; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES"
    if not any(_ATLAS_A2.match(chip) for chip in chips):
        return f"the chip {chips[0]} is not supported; use an Ascend 910B1 to 910B4 (Atlas A2)"
    return None
