"""The probe, on a made-up ROCm machine."""

from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from tileops_core.registry import Registry


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(rocm="6.4", hipcc=True, chips=("gfx942:sramecc+:xnack-",)):
        if hipcc:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin/hipcc").touch(0o755)
        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv("ROCM_PATH", str(tmp_path))
        monkeypatch.setattr(torch.version, "hip", rocm)
        monkeypatch.setattr(torch.version, "cuda", None if rocm else "13.0")
        cards = [SimpleNamespace(name="Card", gcnArchName=c, major=9, minor=4) for c in chips]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index=0: cards[index or 0])
        return Registry(metadata.entry_points(group="tileops"))

    return make


def hip(registry):
    (found,) = [backend for backend in registry.describe() if backend.name == "hip"]
    return found


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ({"rocm": None}, "built without ROCm"),
        ({"hipcc": False}, "hipcc is neither on PATH"),
        ({"chips": ()}, "no AMD GPU"),
        ({"chips": ("gfx1100",)}, "gfx1100 is not supported"),
    ],
)
def test_each_lack_has_its_own_reason(machine, lack, reason):
    found = hip(machine(**lack))
    assert not found.available and reason in found.reason


def test_a_complete_machine_passes(machine):
    registry = machine()
    assert hip(registry).devices == ("Card (gfx942)",)
    assert registry.require("rocm").name == "hip"


def test_auto_does_not_tie_with_cuda(machine):
    registry = machine()
    assert "cuda" in registry.backends
    assert registry.automatic("cuda").name == "hip"
