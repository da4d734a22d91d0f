"""Fetch what `ascend-sim` needs into the cache folder: `python -m tileops_ascend.toolchain`.

tilelang-ascend is built for aarch64 only, so it runs under qemu, on Debian's aarch64 Python. Its
simulator's headers need g++ 14. Everything comes through apt, pip and micromamba as the machine
has them configured, and nothing is installed outside the folder.
"""

import argparse
import fcntl
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tileops_ascend.simulator.layout import RUNTIME_SOURCES, Toolchain

__all__ = ["main"]

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_DEBIAN_PACKAGES = {
    "bookworm": "python3.11-minimal libpython3.11-minimal libpython3.11-stdlib zlib1g libexpat1 "
    "libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1",
    # The wheel needs glibc 2.38, whatever its tag says.
    "trixie": "libc6 libstdc++6 libgcc-s1",
}
_WHEELS = (
    "tilelang-ascend==0.1.4 numpy==1.26.4 ml_dtypes==0.5.1 "
    "attrs cloudpickle decorator psutil tqdm typing_extensions"
)


def main() -> None:
    argparse.ArgumentParser("python -m tileops_ascend.toolchain", description=__doc__).parse_args()
    toolchain = Toolchain()
    steps: dict[Path, Callable[[Path], None]] = {
        toolchain.debian: _unpack_debian,
        toolchain.wheels: _unpack_wheels,
        toolchain.gxx: _install_gxx,
        toolchain.runtime: lambda folder: _build_runtime(toolchain, folder),
    }
    try:
        toolchain.folder.mkdir(parents=True, exist_ok=True)
        with open(toolchain.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for part in toolchain.missing():
                print(f"preparing {part}", flush=True)
                shutil.rmtree(part, ignore_errors=True)  # What an interrupted run left.
                steps[part](part)
                toolchain.stamp(part).touch()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; run the command again to go on")
    print(f"ascend-sim is ready, in {toolchain.folder}")


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    if shutil.which(command[0]) is None:
        raise RuntimeError(
            f"{command[0]} is not on PATH; the toolchain needs Debian's apt, and micromamba"
        )
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _debian_mirror() -> str:
    listed = _run(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"
    )
    for release, _, mirror in (line.partition(" ") for line in listed.splitlines()):
        if release in _DEBIAN_PACKAGES:
            return mirror
    raise RuntimeError("apt has no source for Debian 12 or 13, which the toolchain comes from")


def _unpack_debian(folder: Path) -> None:
    """Apt works on lists of its own, so the machine's stay as they are."""
    host, mirror = _run("dpkg", "--print-architecture").strip(), _debian_mirror()
    architectures = ",".join(sorted({"arm64", host}))
    (folder / "usr/lib").mkdir(parents=True)
    (folder / "lib").symlink_to("usr/lib")
    with tempfile.TemporaryDirectory(dir=folder) as name:
        state = Path(name)
        for empty in ("lists/partial", "archives/partial", "parts"):
            (state / empty).mkdir(parents=True)
        (state / "status").touch()
        source = f"deb [arch={architectures} signed-by={_KEYRING}] {mirror}"
        (state / "sources.list").write_text(
            "".join(f"{source} {r} main\n" for r in _DEBIAN_PACKAGES)
        )
        settings = {
            "Dir::Etc::sourcelist": state / "sources.list",
            "Dir::Etc::sourceparts": state / "parts",
            "Dir::State::lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "APT::Architecture": "arm64",
            "APT::Architectures": architectures,
            "Acquire::Languages": "none",
        }
        apt = ["apt-get", *(f"-o{key}={value}" for key, value in settings.items())]
        wanted = [f"{p}/{r}" for r, packages in _DEBIAN_PACKAGES.items() for p in packages.split()]
        _run(*apt, "update", "--error-on=any")
        _run(*apt, "download", f"qemu-user-static:{host}/bookworm", *wanted, cwd=state)
        for package in state.glob("*.deb"):
            only = ["./usr/bin/qemu-aarch64-static"] if package.name.startswith("qemu") else []
            script = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink "$@"'
            _run("bash", "-o", "pipefail", "-c", script, package, *only, cwd=folder)


def _unpack_wheels(folder: Path) -> None:
    platforms = ("--platform=manylinux2014_aarch64", "--platform=manylinux_2_28_aarch64")
    options = ("--no-deps", "--only-binary=:all:", "--python-version=3.11")
    pip = (sys.executable, "-m", "pip", "install")
    _run(*pip, "--target", folder, *options, *platforms, *_WHEELS.split())


def _install_gxx(folder: Path) -> None:
    platform = "64" if Toolchain.MACHINE == "x86_64" else Toolchain.MACHINE
    # A package cache of its own, so that an interruption cannot damage the user's.
    cache = folder.with_name("conda")
    shutil.rmtree(cache, ignore_errors=True)
    places = ("--root-prefix", cache, "--prefix", folder)
    _run("micromamba", "create", "-y", *places, "-c", "conda-forge", f"gxx_linux-{platform}=14")
    shutil.rmtree(cache, ignore_errors=True)


def _build_runtime(toolchain: Toolchain, folder: Path) -> None:
    """What every kernel shares. Parsing the headers would be most of each kernel's build."""
    shutil.copytree(RUNTIME_SOURCES, folder)
    _run(*toolchain.cxx, "-x", "c++-header", "instructions.h", cwd=folder)
    _run(*toolchain.chip_cxx, "-x", "c++-header", "chip.h", cwd=folder)
    _run(*toolchain.cxx, "-O3", "-c", "machine.cpp", cwd=folder)


if __name__ == "__main__":
    main()
