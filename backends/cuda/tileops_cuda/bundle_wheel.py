"""Write compiled programs as a wheel, which `bundles.py` finds once it is installed."""

import base64
import hashlib
import io
import platform
import zipfile
from collections.abc import Mapping

import msgspec

from tileops import __version__
from tileops.backend import digest
from tileops_cuda.bundles import GROUP, MANIFEST, Manifest, sources


def wheel(binaries: Mapping[str, bytes], arch: str, made_for: str) -> tuple[str, bytes]:
    """Its file name and its content. Bundles of other programs can be installed beside it."""
    names = {key: digest(binary) for key, binary in sorted(binaries.items())}
    manifest = Manifest(__version__, sources(), platform.machine(), arch, made_for, names)
    # Named for what it is meant for, so that a new build of it replaces the old.
    package = f"tileops_bundle_{arch}_{digest(made_for.encode())[:8]}"
    tag, info = f"py3-none-linux_{platform.machine()}", f"{package}-{__version__}.dist-info"
    texts = {
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {package}\nVersion: {__version__}\n"
            f"Summary: Compiled TileOPs kernels\nRequires-Dist: tileops-cuda=={__version__}\n"
        ),
        f"{info}/WHEEL": (
            f"Wheel-Version: 1.0\nGenerator: tileops\nRoot-Is-Purelib: false\nTag: {tag}\n"
        ),
        f"{info}/entry_points.txt": f"[{GROUP}]\n{package} = {package}\n",
    }
    files = {f"{package}/{names[key]}.so": binary for key, binary in binaries.items()}
    files[f"{package}/{MANIFEST}"] = msgspec.json.encode(manifest)
    files |= {name: text.encode() for name, text in texts.items()}
    record = "".join(f"{name},{_hash(data)},{len(data)}\n" for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return f"{package}-{__version__}-{tag}.whl", content.getvalue()


def _hash(data: bytes) -> str:
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
