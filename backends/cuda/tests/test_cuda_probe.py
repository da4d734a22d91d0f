"""The probe says which of the things that the backend needs is missing."""

from types import SimpleNamespace

import pytest
import torch

from tileops_cuda import probe


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One with an A100 and a toolkit."""
    card = SimpleNamespace(name="A100", major=8, minor=0)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (card.major, card.minor))
    monkeypatch.setattr(probe.shutil, "which", lambda name: name)
    return card


def test_a_complete_machine_passes(machine):
    assert probe.missing_requirement() is None
    assert probe.describe_devices() == ["A100 (sm_80)"]


def test_pytorch_without_cuda(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in probe.missing_requirement()


def test_no_device(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no NVIDIA GPU" in probe.missing_requirement()


def test_a_card_before_ampere(machine):
    machine.name, machine.major, machine.minor = "T4", 7, 5
    assert (
        "from sm_80" in probe.missing_requirement() and "T4 (sm_75)" in probe.missing_requirement()
    )


def test_a_toolkit_without_nvcc(machine, tmp_path):
    (tmp_path / "bin" / "nvcc").unlink()
    assert "no bin/nvcc" in probe.missing_requirement()


def test_no_host_compiler(machine, monkeypatch):
    monkeypatch.setattr(probe.shutil, "which", lambda name: None)
    assert "g++" in probe.missing_requirement()
