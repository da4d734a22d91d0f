"""The probe, on a made-up Atlas machine."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

import tileops
from tileops_ascend import tileops_backends


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(
        torch_npu=True,
        cann=True,
        bisheng=True,
        compilers=("tilelang_ascend",),
        chips=("Ascend910B3",),
    ):
        npu = SimpleNamespace(device_count=lambda: len(chips), get_device_name=chips.__getitem__)
        module = SimpleNamespace(__spec__=ModuleSpec("torch_npu", None), npu=npu)
        monkeypatch.setitem(sys.modules, "torch_npu", module if torch_npu else None)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path if cann else tmp_path / "absent"))
        (tmp_path / "bisheng").touch(0o755 if bisheng else 0o644)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in compilers:
            (tmp_path / f"{name}-1.0.dist-info").mkdir()
        backend, _ = tileops_backends()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return backend.probe()

    return make


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ({"torch_npu": False}, "torch_npu is not installed"),
        ({"cann": False}, "CANN is not set up"),
        ({"bisheng": False}, "CANN's compiler, bisheng, is not on PATH"),
        ({"compilers": ()}, "tilelang-ascend is not installed"),
        ({"compilers": ("tilelang",)}, "mainline TileLang is installed"),
        ({"compilers": ("tilelang", "tilelang_ascend")}, "mainline TileLang is installed"),
        ({"chips": ()}, "no NPU is visible"),
        ({"chips": ("Ascend310P3",)}, "the chip Ascend310P3 is not supported"),
        ({"chips": ("Ascend910B",)}, "the chip Ascend910B is not supported"),
    ],
)
def test_each_lack_has_its_own_reason(machine, lack, reason):
    assert machine(**lack).startswith(reason)


def test_all_missing_software_is_named_at_once(machine):
    reason = machine(torch_npu=False, cann=False, compilers=())
    assert all(part in reason for part in ("torch_npu", "CANN is not", "tilelang-ascend"))


def test_a_complete_machine_passes(machine):
    assert machine() is None


def test_npu_is_refused_here_and_the_backend_stays():
    before = tileops.get_backend()
    with pytest.raises(tileops.BackendUnavailableError, match="'ascend' cannot run: torch_npu"):
        tileops.set_backend("npu")
    assert tileops.get_backend() == before
