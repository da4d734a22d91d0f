"""Find out whether the CUDA backends can run, without importing TileLang."""

import os
import shutil
from importlib import metadata
from pathlib import Path

import torch

from tileops_portable import missing_tilelang

OLDEST_CAPABILITY = (8, 0)


def missing_requirement() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build of it"
    if not torch.cuda.is_available():
        return "PyTorch sees no NVIDIA GPU; check the driver and CUDA_VISIBLE_DEVICES"
    devices = range(torch.cuda.device_count())
    if all(torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY for device in devices):
        return f"it needs a GPU from sm_80 (Ampere) on, and found {', '.join(describe_devices())}"
    return missing_nvcc() or missing_host_compiler() or missing_tilelang()


def missing_nvcc() -> str | None:
    """Looks where TileLang looks."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        found = Path(home, "bin", "nvcc").exists()
        return None if found else f"{home} has no bin/nvcc; point CUDA_HOME at a CUDA toolkit"
    from_pip = any(metadata.distributions(name="nvidia-cuda-nvcc"))
    if shutil.which("nvcc") or from_pip or Path("/usr/local/cuda/bin/nvcc").exists():
        return None
    return "nvcc was not found; install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME"


def missing_host_compiler() -> str | None:
    return None if shutil.which("g++") else "g++ was not found, and nvcc needs it; install it"


def describe_devices() -> list[str]:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{card.name} (sm_{card.major}{card.minor})" for card in cards]
