"""The probe says which of the things that the backend needs is missing."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from tileops_cuda import probe


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """One with an A100 and a toolkit."""
    card = SimpleNamespace(name="A100", major=8, minor=0)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text("#!/bin/sh\necho V12.4.131 sm_80 sm_86 sm_89 sm_90")
    (tmp_path / "bin" / "nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (card.major, card.minor))
    monkeypatch.setattr(shutil, "which", lambda name: name)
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
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "g++" in probe.missing_requirement()


def test_an_nvcc_that_is_older_than_the_card(machine):
    machine.major = 12
    reason = probe.missing_requirement()
    assert "nvcc 12.4" in reason and "cannot build for sm_120" in reason and "\n" not in reason
    assert 'pip install "cuda-toolkit[nvcc,cccl,cudart]==13.0.*"' in reason


def test_an_nvcc_beside_another_releases_headers(machine, tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "cuda_runtime_api.h").write_text("#define CUDART_VERSION  13000\n")
    assert "nvcc is 12.4, and its headers are CUDA 13.0's" in probe.missing_requirement()
