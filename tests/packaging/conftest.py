"""Throwaway environments outside the checkout, beside an index that squats on our names."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tileops_core.steps.steps import PROGRAM_LOG

CHECKOUT = Path(__file__).parents[2]
NAMES = ("tileops", "tileops_portable", "tileops_cuda", "tileops_hip", "tileops_ascend")


class Environment:
    """A virtual environment that borrows every installed package but ours, and is offline."""

    def __init__(self, folder, borrowed, squatters):
        venv.create(folder, symlinks=True)
        (self.site,) = folder.glob("lib/python*/site-packages")
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")
        shutil.copy(CHECKOUT / "tests/start/sitecustomize.py", self.site)
        self.folder = folder
        self.variables = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "TILEOPS"))},
            PROGRAM_LOG: os.environ.get(PROGRAM_LOG, ""),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(squatters),
            "PIP_NO_CACHE_DIR": "1",
        }

    def run(self, program, *arguments, status=0, **variables):
        done = subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=self.folder,
            env=self.variables | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def pip(self, *arguments, **options):
        return self.run("python", "-m", "pip", *arguments, **options)

    def install(self, *arguments, **options):
        return self.pip("install", "--no-build-isolation", *arguments, **options)

    def installed(self):
        """Our distributions, after checking that none is a squatter's."""
        found = dict(path.stem.split("-") for path in self.site.glob("tileops*.dist-info"))
        assert set(found.values()) <= {"0.1.0+tl"}, found
        return set(found)

    def origin(self, name):
        (record,) = self.site.glob(f"{name}-*.dist-info/direct_url.json")
        return json.loads(record.read_text())


@pytest.fixture(scope="session")
def borrowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("borrowed")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "tileops" not in path.name:
            (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture(scope="session")
def squatters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squatters")
    for name in NAMES:
        for version in ("0.1.0", "99.0"):
            files = {
                "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
                "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "RECORD": "",
            }
            with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                for file, text in files.items():
                    wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
    return folder


@pytest.fixture
def environment(tmp_path, borrowed, squatters):
    return Environment(tmp_path / "venv", borrowed, squatters)


@pytest.fixture
def clone(tmp_path):
    """A copy of the working tree's sources."""
    folder = tmp_path / "clone"
    folder.mkdir()
    for name in ("pyproject.toml", "hatch_build.py", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    for name in ("tileops", "tileops_core", "conformance", "backends", "examples"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / name, folder / name, symlinks=True, ignore=ignore)
    return folder
