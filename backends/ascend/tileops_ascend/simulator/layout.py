"""Where the simulator's toolchain lies in the cache folder, and how its programs are run."""

import hashlib
import platform
from pathlib import Path

from tileops.backend import cache_dir

RUNTIME_SOURCES = Path(__file__).with_name("runtime")
_FLAGS = (
    "-std=c++23 -O1 -w -fmax-errors=3 -fPIC -pthread -fno-strict-aliasing -fno-gnu-unique "
    "-DNDEBUG -D__CPU_SIM"
)
_CHIP_FLAGS = (
    "-std=c++23 -w -fmax-errors=3 -fPIC -fno-gnu-unique -D__DAV_C220_VEC__ -D__DAV_C220_CUBE__"
)


class Toolchain:
    MACHINE = platform.machine()

    def __init__(self) -> None:
        self.folder = cache_dir() / "ascend-sim-v1"
        self.debian = self.folder / "debian"
        self.wheels = self.folder / "wheels"
        self.gxx = self.folder / "gxx"
        sources = b"".join(path.read_bytes() for path in sorted(RUNTIME_SOURCES.iterdir()))
        digest = hashlib.sha256(sources + (_FLAGS + _CHIP_FLAGS).encode()).hexdigest()
        self.runtime = self.folder / f"runtime-{digest[:16]}"

    @staticmethod
    def stamp(part: Path) -> Path:
        """The file that says that a part is whole."""
        return part / "complete"

    def missing(self) -> list[Path]:
        parts = (self.debian, self.wheels, self.gxx, self.runtime)
        return [part for part in parts if not self.stamp(part).exists()]

    @property
    def python(self) -> list[str]:
        """An aarch64 Python that finds tilelang-ascend, and nothing of the user's."""
        qemu, python = (self.debian / "usr/bin" / n for n in ("qemu-aarch64-static", "python3.11"))
        return [
            *(str(qemu), "-cpu", "cortex-a72", "-L", str(self.debian)),
            *("-E", f"PYTHONHOME={self.debian}/usr", "-E", f"PYTHONPATH={self.wheels}"),
            *("-E", "OPENBLAS_NUM_THREADS=1"),  # A second thread slows all of qemu's atomics.
            *("-U", "LD_PRELOAD", "-U", "LD_LIBRARY_PATH", "-U", "PYTHONDONTWRITEBYTECODE"),
            *(str(python), "-s", "-P"),
        ]

    @property
    def cxx(self) -> list[str]:
        return self.cxx_with(_FLAGS)

    @property
    def chip_cxx(self) -> list[str]:
        """For the chip's own templates."""
        return self.cxx_with(_CHIP_FLAGS)

    def cxx_with(self, flags: str) -> list[str]:
        headers = (self.wheels / "tilelang" / name for name in ("src", "3rdparty/pto-isa/include"))
        compiler = self.gxx / f"bin/{self.MACHINE}-conda-linux-gnu-g++"
        return [str(compiler), *flags.split(), *(f"-I{folder}" for folder in headers)]


def probe() -> str | None:
    if Toolchain().missing():
        return "its toolchain is missing or out of date; run python -m tileops_ascend.toolchain"
    return None
