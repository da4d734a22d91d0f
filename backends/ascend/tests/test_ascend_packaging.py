"""What pip makes of `tileops[ascend]` on other machines. Empty wheels stand for the index."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[3]
INDEX = {
    "torch": "2.13.0",
    "filelock": "3.20.0",
    "msgspec": "0.19.0",
    "pluggy": "1.6.0",
    "tqdm": "4.67.0",
    "tilelang": "0.1.16",
    "tilelang_ascend": "0.1.4",
    "torch_npu": "2.13.0",
}
# pip's own --platform and --python-version leave the markers of requirements alone.
PIP_ELSEWHERE = """
import platform, runpy, sys
machine, version = sys.argv.pop(1), sys.argv.pop(1)
platform.machine = lambda: machine
platform.python_version_tuple = lambda: (*version.split("."), "0")
runpy.run_module("pip", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("machine", "python", "expected"),
    [
        ("aarch64", "3.11", {"tilelang_ascend", "torch_npu"}),
        ("aarch64", "3.12", set()),
        ("x86_64", "3.11", set()),
    ],
)
def test_the_extra_brings_the_fork_where_it_runs(tmp_path, machine, python, expected):
    for name, version in INDEX.items():
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            folder = f"{name}-{version}.dist-info"
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{folder}/METADATA", metadata)
            wheel.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    pip = [sys.executable, "-c", PIP_ELSEWHERE, machine, python, "--isolated", "--quiet"]
    options = ["--dry-run", "--ignore-installed", "--no-build-isolation", "--report", "-"]
    index = ["--no-index", "--find-links", tmp_path]
    report = subprocess.check_output([*pip, "install", *options, *index, f"{CHECKOUT}[ascend]"])
    names = {entry["metadata"]["name"].replace("-", "_") for entry in json.loads(report)["install"]}
    core = {"tileops", "torch", "filelock", "msgspec", "pluggy", "tqdm"}
    assert names == {"tileops_ascend", *core, *expected}
