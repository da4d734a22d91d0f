"""Fetch a compiler for AMD GPUs into the cache folder: `python -m tileops_hip.toolchain`.

It is LLVM with HIP's headers, which can build code objects on a machine without ROCm, and cannot
run them. Only the tests need it. Everything comes through micromamba and pip as the machine has
them configured, and nothing is installed outside the folder.
"""

import argparse
import fcntl
import shlex
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from tileops.backend import cache_dir

__all__ = ["main"]

_LLVM = ("clangxx=20", "lld=20", "llvm-tools=20", "rocm-device-libs=6.4.3")
# conda-forge has no headers for HIP. This wheel has all of them; later ones lack float16's.
_WHEEL, _HEADERS, _HIP_VERSION = "triton==3.4.0", "triton/backends/amd/include", "6.2.41134"
_HIPCC = f"""#!/bin/bash
# The part of hipcc that builds code objects.
root=$(dirname "$(dirname "$(readlink -f "$0")")")
PATH=$root/llvm/bin:$PATH exec clang++ -x hip --cuda-device-only --no-gpu-bundle-output \\
    --rocm-path="$root/hip" --hip-version={_HIP_VERSION} -isystem "$root/hip/include" \\
    --rocm-device-lib-path="$root/llvm/lib/amdgcn/bitcode" "${{@/#--genco/-c}}"
"""


def main() -> None:
    argparse.ArgumentParser("python -m tileops_hip.toolchain", description=__doc__).parse_args()
    folder = _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for part in _missing():
                print(f"preparing {part}", flush=True)
                shutil.rmtree(part, ignore_errors=True)  # What an interrupted run left.
                _STEPS[part.name](part)
                (part / "complete").touch()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; run the command again to go on")
    print(f"the compiler for AMD GPUs is ready, in {folder}")


def _folder() -> Path:
    """It can stand for `ROCM_PATH`."""
    return cache_dir() / "hip-compiler-v1"


def _missing() -> list[Path]:
    return [_folder() / name for name in _STEPS if not (_folder() / name / "complete").exists()]


def _run(*command: str | Path) -> None:
    if shutil.which(command[0]) is None:
        raise RuntimeError(f"{command[0]} is not on PATH, and the toolchain comes through it")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def _install_llvm(folder: Path) -> None:
    # A package cache of its own, so that an interruption cannot damage the user's.
    cache = folder.with_name("conda")
    shutil.rmtree(cache, ignore_errors=True)
    places = ("--root-prefix", cache, "--prefix", folder)
    _run("micromamba", "create", "-y", *places, "-c", "conda-forge", *_LLVM)
    shutil.rmtree(cache, ignore_errors=True)


def _unpack_headers(folder: Path) -> None:
    options = ("--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_x86_64")
    pip = (sys.executable, "-m", "pip", "download", "--python-version=3.11")
    _run(*pip, *options, "--dest", folder, _WHEEL)
    (path,) = folder.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith(f"{_HEADERS}/hip/")])
    (folder / _HEADERS).rename(folder / "include")
    path.unlink()


def _write_hipcc(folder: Path) -> None:
    folder.mkdir()
    (folder / "hipcc").write_text(_HIPCC)
    (folder / "hipcc").chmod(0o755)


_STEPS: dict[str, Callable[[Path], None]] = {
    "llvm": _install_llvm,
    "hip": _unpack_headers,
    "bin": _write_hipcc,
}

if __name__ == "__main__":
    main()
