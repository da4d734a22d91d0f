"""Fixtures and marks for every test in the checkout."""

import gc
import logging
import os
from logging.handlers import BufferingHandler

import pytest
import torch

from tileops_core.provenance import commit
from tileops_core.registry import registry
from tileops_core.tuning.pool import POOL


@pytest.fixture(scope="session")
def missing_toolchain():
    """Call it with what is missing. CI must have every toolchain, while a user gets a skip."""

    def report(reason):
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)

    return report


@pytest.fixture
def note_compilation(record_property):
    """Says in pytest's `--junitxml` what a test compiles, for the support matrix."""

    def note(backend, chip, op):
        for item in {"backend": backend, "chip": chip, "op": op, "commit": commit() or ""}.items():
            record_property(*item)

    return note


def pytest_sessionfinish():
    gc.freeze()  # pytest is about to collect five times over.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """PyTorch and transformers import a million objects, which every collection would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def quiet_tracing():
    """TileLang logs what it finds dubious in a program, and every user would see that."""
    logger, handler = logging.getLogger("tilelang.language.eager.builder"), BufferingHandler(100)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    assert not [record.getMessage() for record in handler.buffer]


@pytest.fixture(scope="module")
def install_plugin(tmp_path_factory):
    """Installs a module's file as a plugin, for this process and for those that it starts."""
    folder = tmp_path_factory.mktemp("plugins")

    def install(path):
        name = f"tileops_{path.stem}"
        (folder / f"{name}.py").write_text(path.read_text())
        record = folder / f"{name}-1.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (record / "entry_points.txt").write_text(f"[tileops]\n{path.stem} = {name}\n")
        patches.syspath_prepend(folder)
        patches.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        registry.cache_clear()
        POOL.close()

    with pytest.MonkeyPatch.context() as patches:
        yield install
    registry.cache_clear()
    POOL.close()
