"""Say what this machine lacks for the `hip` backends, without importing TileLang."""

import os
import shutil
from typing import Any

import torch

from tileops_portable.probe import missing_tilelang

LDS_BYTES = {"gfx90a": 64 << 10, "gfx942": 64 << 10, "gfx950": 160 << 10}
"""The supported chips, and the shared memory that a block may use on each."""


def probe() -> str | None:
    if torch.version.hip is None:
        return f"PyTorch {torch.__version__} is built without ROCm; install a ROCm build of PyTorch"
    rocm_bin = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin")
    if not (shutil.which("hipcc") or shutil.which("hipcc", path=rocm_bin)):
        return f"hipcc is neither on PATH nor in {rocm_bin}; install ROCm, or set ROCM_PATH"
    chips = [chip_of(card) for card in _cards()]
    if not chips:
        return "no AMD GPU is visible; check the amdgpu driver and HIP_VISIBLE_DEVICES"
    if not set(chips) & set(LDS_BYTES):
        return (
            f"the chip {', '.join(dict.fromkeys(chips))} is not supported; "
            f"use one of {', '.join(LDS_BYTES)}"
        )
    return missing_host_tools()


def missing_host_tools() -> str | None:
    """All that `hip-sim` needs. `hip` builds its launchers with them."""
    return missing_tilelang() if shutil.which("g++") else "g++ was not found; install it"


def devices() -> list[str]:
    return [f"{card.name} ({chip_of(card)})" for card in _cards()]


def _cards() -> list[Any]:
    return [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))]


def chip_of(card: Any) -> str:
    """The name without its features, which follow it as in `gfx942:sramecc+:xnack-`."""
    return card.gcnArchName.partition(":")[0]
