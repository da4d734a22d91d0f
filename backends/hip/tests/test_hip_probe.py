"""The probe, on a made-up ROCm machine."""

from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from tileops_core.registry import Registry
from tileops_hip.target import target_of
from tileops_portable.kernels import PORTABLE


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(rocm="6.4", tools=("hipcc", "g++"), chips=("gfx942:sramecc+:xnack-",)):
        (tmp_path / "bin").mkdir()
        for tool in tools:
            (tmp_path / "bin" / tool).touch(0o755)
            (tmp_path / "bin" / tool).write_text("#!/bin/sh\necho V13.0.88 sm_90 sm_94")
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("ROCM_PATH", str(tmp_path))
        monkeypatch.setattr(torch.version, "hip", rocm)
        monkeypatch.setattr(torch.version, "cuda", None if rocm else "13.0")
        common = {"name": "Card", "major": 9, "minor": 4, "multi_processor_count": 304}
        cards = [SimpleNamespace(gcnArchName=chip, **common) for chip in chips]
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
        ({"tools": ("g++",)}, "hipcc is neither on PATH"),
        ({"tools": ("hipcc",)}, "g++ was not found"),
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


@pytest.mark.parametrize(("rocm", "expected"), [("6.4", "hip"), (None, "cuda")])
def test_auto_follows_pytorchs_build_when_both_plugins_could_compile(machine, rocm, expected):
    registry = machine(rocm, tools=("hipcc", "nvcc", "g++"))
    assert {"cuda", "hip"} <= set(registry.backends)
    assert registry.automatic("cuda").name == expected


def test_both_backends_offer_every_portable_op(machine):
    registry = machine()
    assert set(registry.require("hip").kernels) == set(PORTABLE)
    assert set(registry.require("hip-sim").kernels) == set(PORTABLE)


def test_each_card_of_a_mixed_machine_is_its_own_target(machine, monkeypatch):
    machine(chips=("gfx950:xnack-", "gfx1100"))
    by_index = torch.cuda.get_device_properties
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: by_index(device.index))
    first, second = (target_of.__wrapped__(torch.device("cuda", index)) for index in (0, 1))
    assert (first.chip, first.shared_bytes, first.refusal()) == ("gfx950", 163840, None)
    assert second.device_index == 1 and "the device is gfx1100" in second.refusal()
