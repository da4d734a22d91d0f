"""Find tilelang-ascend, from its wheel or a source build, without importing it."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_WHEELS_CXX_LIBRARY = "GLIBCXX_3.4.32"
_INSTALL = (
    "run pip install tilelang-ascend==0.1.4 on aarch64 with Python 3.11, "
    "and elsewhere build that release from its source"
)


def folder() -> Path | None:
    """Whichever TileLang Python would import. A source build has mainline's name too."""
    found = find_spec("tilelang")
    return Path(found.origin).parent if found and found.origin else None


def identity() -> str:
    """Changes when it is rebuilt or replaced. A source build may keep its libraries beside it."""
    package = folder()
    assert package is not None
    files = [package / "__init__.py", *package.glob("lib/*.so"), *package.parent.glob("build/*.so")]
    return repr(sorted((str(file), file.stat().st_mtime_ns) for file in files))


def lacks() -> Iterator[str]:
    package = folder()
    if package is None:
        yield f"tilelang-ascend is not installed; {_INSTALL}"
        return
    from_wheel = _is_installed("tilelang-ascend")
    is_fork = (package / "language/ascend_tile.py").exists()
    if not is_fork or (from_wheel and _is_installed("tilelang")):
        yield (
            "mainline TileLang is installed, and tilelang-ascend needs its import name; "
            "use an environment without tilelang, tileops-cuda and tileops-hip"
        )
        return
    library = _cxx_library()
    if from_wheel and library and _WHEELS_CXX_LIBRARY.encode() not in library.read_bytes():
        yield (
            f"{library} lacks {_WHEELS_CXX_LIBRARY}, which tilelang-ascend's wheel needs; "
            "use GCC 13.2's libstdc++ or a later one, or build tilelang-ascend from its source"
        )
    yield from _lacks_for_the_first_import(package / "jit/adapter/cython")


def _lacks_for_the_first_import(adapter: Path) -> Iterator[str]:
    """It builds a wrapper in its own folder, once for each version of Python."""
    version = f"py{sys.version_info.major}{sys.version_info.minor}"
    if (adapter / ".cycache" / version / "cython_wrapper.so").exists():
        return
    tools = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    needs = {
        "g++ on PATH": any(map(shutil.which, ("g++", "clang++", "c++"))),
        "Cython": any(shutil.which(name, path=tools) for name in ("cython", "cython3")),
        "Python.h": Path(sysconfig.get_path("include"), "Python.h").exists(),
        f"leave to write in {adapter}": os.access(adapter, os.W_OK),
    }
    if missing := [name for name, present in needs.items() if not present]:
        listed = ", ".join(missing)
        yield f"tilelang-ascend builds a wrapper at its first import, and needs {listed}"


def _cxx_library() -> Path | None:
    """The one that PyTorch has already loaded, which every later library must share."""
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return next((Path(name) for name in mapped if "/libstdc++.so" in name), None)


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
