"""Find the CUDA toolkit where TileLang will, without importing it."""

import os
import re
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

_USUAL_HOME = Path("/usr/local/cuda")


def home() -> Path | None:
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named)
    if on_path := shutil.which("nvcc"):
        visible = Path(on_path).parents[1]
        whole = (visible / "include" / "cuda_runtime.h").exists()
        return visible if whole else Path(on_path).resolve().parents[1]
    for distribution in metadata.distributions(name="nvidia-cuda-nvcc"):
        for file in distribution.files or ():
            if file.name == "nvcc":
                return Path(file.locate()).parents[1]
    return _USUAL_HOME if _USUAL_HOME.exists() else None


def nvcc() -> Path:
    return (home() or _USUAL_HOME) / "bin" / "nvcc"


def include_folder() -> Path:
    """nvcc is asked, since it may be a script that starts one elsewhere."""
    found = re.search(r'INCLUDES="-I([^"]+)"', _answer(nvcc(), "--dryrun", "-E", "any.cu"))
    return Path(found[1]) if found else nvcc().parents[1] / "include"


def release() -> str:
    """Such as `13.0.88`."""
    found = re.search(r"\bV(\d+\.\d+\S*)", _answer(nvcc(), "--version"))
    return found[1] if found else "unknown"


def install_command() -> str:
    """nvcc must match the headers that PyTorch's own CUDA packages have brought."""
    version = torch.version.cuda or "13.0"
    if int(version.split(".")[0]) < 13:  # Earlier wheels have ptxas, but no nvcc.
        return f"install the CUDA {version} toolkit, and put nvcc on PATH or set CUDA_HOME"
    return f'run pip install "cuda-toolkit[nvcc,cccl,cudart]=={version}.*"'


def missing_nvcc(arch: str | None = None) -> str | None:
    """Why nvcc cannot build, for that architecture if one is given."""
    if (folder := home()) is None:
        return f"nvcc was not found; {install_command()}"
    if not nvcc().exists():
        return f"{folder} has no bin/nvcc; point CUDA_HOME at a CUDA toolkit"
    version = release().rpartition(".")[0]
    if (headers := _headers_version(include_folder())) not in (None, version):
        return f"nvcc is {version}, and its headers are CUDA {headers}'s; {install_command()}"
    if arch and arch.removesuffix("a") not in _answer(nvcc(), "--list-gpu-code").split():
        return f"nvcc {version} at {nvcc()} cannot build for {arch}; {install_command()}"
    return None


def missing_host_compiler() -> str | None:
    return None if shutil.which("g++") else "g++ was not found, and nvcc needs it; install it"


@cache
def _headers_version(folder: Path) -> str | None:
    header = folder / "cuda_runtime_api.h"
    found = header.exists() and re.search(rb"#define CUDART_VERSION +(\d+)", header.read_bytes())
    return f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}" if found else None


@cache
def _answer(program: Path, *options: str) -> str:
    done = subprocess.run([program, *options], capture_output=True, text=True)
    return done.stdout + done.stderr
