"""The guides work word for word, outside the checkout."""

import os
import subprocess
from pathlib import Path

import pytest

from tileops_cuda.toolkit import missing_nvcc

pytestmark = pytest.mark.slow
DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", [DOCS / "adding-a-backend.md"], ids=["guide"])
def test_from_an_empty_folder_to_a_tuned_plugin(blocks, environment, clone, tmp_path):
    environment.install(f"{clone}[conformance]")
    follow(blocks, environment, tmp_path)
    assert environment.installed() == {"tileops"}


@pytest.mark.parametrize("page", [DOCS / "tutorial.md"], ids=["tutorial"])
def test_from_an_empty_file_to_a_checked_op(
    blocks, environment, clone, tmp_path, missing_toolchain
):
    if missing := missing_nvcc():
        missing_toolchain(missing)
    environment.install(f"{clone}[conformance,cuda]")
    follow(blocks, environment, tmp_path)


def follow(blocks, environment, tmp_path):
    variables = environment.variables | {
        "PATH": f"{environment.folder / 'bin'}:{os.environ['PATH']}",
        "PIP_NO_BUILD_ISOLATION": "false",  # The value is that of `build_isolation`.
        "TILEOPS_CACHE_DIR": str(tmp_path / "cache"),
    }
    folder, output = tmp_path / "empty", ""
    folder.mkdir()
    for block in blocks:
        if block.mark == "file":
            (folder / block.text.splitlines()[0].removeprefix("# ")).write_text(block.text)
        elif block.mark == "prints":
            block.assert_printed(output)
        else:
            assert block.language == "sh"
            # The environment borrows pip as a module, and so has no script for it.
            script = f'pip() {{ python -m pip "$@"; }}\n{block.text}pwd'
            done = subprocess.run(
                ["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, block.text + done.stdout + done.stderr
            output, folder = done.stdout, Path(done.stdout.splitlines()[-1])
