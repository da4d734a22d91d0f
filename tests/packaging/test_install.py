"""Every way to install gives our own distributions, and works outside the checkout."""

import json
import platform
import shutil
import subprocess
from contextlib import contextmanager

import pytest

pytestmark = pytest.mark.slow

CUDA = {"tileops", "tileops_portable", "tileops_cuda"}
PINS = ("tilelang==0.1.12", "apache-tvm-ffi==0.1.11")
USE = """
import sys, torch, tileops
from tileops.ops import GemmOp
assert GemmOp()(torch.ones(2, 3), torch.ones(4, 3)).tolist() == [[3] * 4] * 2
assert tileops.__file__.startswith(sys.prefix) and "tilelang" not in sys.modules
"""


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("cuda", CUDA),
        ("hip", {"tileops", "tileops_portable", "tileops_hip"}),
        pytest.param(
            "ascend",
            {"tileops", "tileops_ascend"},
            marks=pytest.mark.skipif(platform.machine() == "aarch64", reason="it would download"),
        ),
    ],
)
def test_an_extra_from_a_clone_and_uninstalled_alone(environment, clone, extra, expected):
    environment.install(f"{clone}[{extra}]")
    shutil.rmtree(clone)
    assert environment.installed() == expected
    environment.run("python", "-c", USE)
    absent = f"tileops-{extra} is not installed"
    info = environment.run("tileops", "info")
    assert absent not in info and "failed to load" not in info

    environment.pip("uninstall", "--yes", f"tileops-{extra}")
    assert environment.installed() == expected - {f"tileops_{extra}"}
    assert absent in environment.run("tileops", "info")


@contextmanager
def beside_a_servers_pins(environment):
    """Their records hide the versions that the environment borrows."""
    records = []
    for name, version in (pin.split("==") for pin in PINS):
        records.append(environment.site / f"{name.replace('-', '_')}-{version}.dist-info")
        records[-1].mkdir()
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (records[-1] / "METADATA").write_text(text)
    yield
    assert environment.installed() == CUDA
    for record in records:
        shutil.rmtree(record)


def test_the_runtime_from_a_clone_beside_another_tilelang(environment, clone):
    with beside_a_servers_pins(environment):
        environment.install(f"{clone}[cuda-runtime]", *PINS)
        assert "TileLang 0.1.12 is installed" in environment.run("tileops", "info")


def test_release_wheels(environment, clone, tmp_path):
    wheels = tmp_path / "wheels"
    projects = [clone, *clone.glob("backends/*/")]
    options = ["--no-deps", "--no-build-isolation", "--wheel-dir", wheels]
    environment.pip("wheel", *options, *projects, TILEOPS_RELEASE="1")
    shutil.rmtree(clone)
    with beside_a_servers_pins(environment):
        environment.install("--find-links", wheels, "tileops[cuda-runtime]==0.1.0+tl", *PINS)
    environment.install("--find-links", wheels, "tileops[cuda]==0.1.0+tl")
    assert environment.installed() == CUDA
    environment.run("python", "-c", USE)


def test_a_git_url_takes_backends_from_the_same_commit(environment, clone):
    def git(*arguments):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=clone, text=True).strip()

    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "-m", "Wanted")
    wanted = git("rev-parse", "HEAD")
    git("commit", "--quiet", "--allow-empty", "-m", "Later")
    with beside_a_servers_pins(environment):
        environment.install(f"tileops[cuda-runtime] @ git+file://localhost{clone}@{wanted}", *PINS)
    environment.install(f"tileops[cuda] @ git+file://localhost{clone}@{wanted}")
    assert environment.installed() == CUDA
    assert {environment.origin(name)["vcs_info"]["commit_id"] for name in CUDA} == {wanted}
    environment.run("python", "-c", USE)


def test_editable_dev_makes_the_backends_editable_too(environment, clone):
    environment.install("-e", f"{clone}[dev]")
    assert environment.installed() == CUDA | {"tileops_hip", "tileops_ascend"}
    names = [*environment.installed(), "tileops_conformance"]
    locate = f"import importlib.util as u; [print(u.find_spec(n).origin) for n in {names}]"
    origins = environment.run("python", "-c", locate).splitlines()
    assert len(origins) == 6 and all(origin.startswith(str(clone)) for origin in origins)


def test_a_backend_by_path_needs_our_core(environment, clone):
    refusal = environment.install(clone / "backends/cuda", status=1)
    assert "tileops==0.1.0+tl" in refusal and environment.installed() == set()
    environment.install(clone)
    environment.install(clone / "backends/cuda")
    assert environment.installed() == CUDA


def test_the_example_plugin_is_selected_by_name_and_conforms(environment, clone, tmp_path):
    assert len((clone / "examples/backend/tileops_example.py").read_text().splitlines()) < 100
    environment.install(f"{clone}[conformance]", clone / "examples/backend")
    shutil.rmtree(clone)
    select = """
import torch, tileops
call = tileops.functional.rms_norm, torch.ones(4)
print(tileops.explain(*call).backend)
tileops.set_backend("example")
print(tileops.explain(*call).kernel)
"""
    assert environment.run("python", "-c", select).split() == ["reference", "euclidean_rms_norm"]

    results = tmp_path / "results.json"
    options = ["--backend", "example", "--op", "rms_norm", "--json", results]
    environment.run("tileops", "conformance", *options)
    ((kernel, passed),) = json.loads(results.read_text())["kernels"].items()
    assert "euclidean_rms_norm" in kernel and passed > 10
