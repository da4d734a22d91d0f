import importlib
from pathlib import Path

import pytest
import torch

from tileops_core.dispatch import OPERATORS
from tileops_core.tuning import store
from tileops_core.tuning.background import BACKGROUND


@pytest.fixture(scope="module")
def moody(install_plugin):
    install_plugin(Path(__file__).with_name("moody.py"))
    return importlib.import_module("tileops_moody")


@pytest.fixture
def forget():
    """Leaves this process knowing only what a new one would."""

    def forget():
        BACKGROUND.finish()
        BACKGROUND.clear()
        store._tunings_under.cache_clear()
        for operator in OPERATORS.values():
            operator.plans.clear()

    return forget


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """One folder, since the worker processes keep the one that they started with."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def tunings(shared_cache, monkeypatch, forget):
    """The folder of tunings, empty."""
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(shared_cache))
    monkeypatch.delenv("TILEOPS_AUTOTUNE", raising=False)
    for path in shared_cache.glob("tunings-v1/*.json"):
        path.unlink()
    torch.manual_seed(0)
    forget()
    yield shared_cache / "tunings-v1"
    forget()
