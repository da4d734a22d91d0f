"""The probe, on a made-up Atlas machine."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import tileops
from tileops_ascend import fork, tileops_backends

RELEASE = ".".join(torch.__version__.split(".")[:2])
WRAPPER = f"jit/adapter/cython/.cycache/py3{sys.version_info.minor}/cython_wrapper.so"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def write(name, text="", mode=0o755):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)

    def make(
        torch_npu=f"{RELEASE}.0.post4",
        cann=True,
        tools=("bisheng", "g++", "cython", "Python.h"),
        compilers=("tilelang_ascend",),
        files=("language/ascend_tile.py", "jit/adapter/cython/adapter.py"),
        cxx="GLIBCXX_3.4.32",
        chips=("Ascend910B3",),
    ):
        npu = SimpleNamespace(device_count=lambda: len(chips), get_device_name=chips.__getitem__)
        module = SimpleNamespace(__spec__=ModuleSpec("torch_npu", None), npu=npu)
        monkeypatch.setitem(sys.modules, "torch_npu", module if torch_npu else None)
        monkeypatch.delitem(sys.modules, "tilelang", raising=False)
        monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path if cann else tmp_path / "absent"))
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in tools:
            write(name)
        for name in ("__init__.py", *files) if files else ():
            write(f"tilelang/{name}")
        for name, version in {**dict.fromkeys(compilers, "1.0"), "torch_npu": torch_npu}.items():
            write(f"{name}-{version}.dist-info/METADATA", f"Version: {version}\n")
        write("libstdc++.so.6", cxx)
        backend, _ = tileops_backends()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            patch.setattr(fork, "_cxx_library", lambda: tmp_path / "libstdc++.so.6")
            patch.setattr(fork.sysconfig, "get_path", lambda name: str(tmp_path))
            return backend.probe()

    return make


@pytest.mark.parametrize(
    ("lack", "reason"),
    [
        ({"torch_npu": False}, "torch_npu is not installed"),
        ({"cann": False}, "CANN is not set up"),
        ({"torch_npu": "2.1.0"}, f"torch_npu 2.1.0 is not for PyTorch {RELEASE}"),
        ({"tools": ()}, "CANN's compiler, bisheng, is not on PATH"),
        ({"compilers": (), "files": ()}, "tilelang-ascend is not installed"),
        ({"compilers": ("tilelang",), "files": ("env.py",)}, "mainline TileLang is installed"),
        ({"compilers": ("tilelang", "tilelang_ascend")}, "mainline TileLang is installed"),
        ({"cxx": "GLIBCXX_3.4.30"}, "libstdc++.so.6 lacks GLIBCXX_3.4.32"),
        ({"tools": ("bisheng",)}, "first import, and needs g++ on PATH, Cython, Python.h"),
        ({"chips": ()}, "no NPU is visible"),
        ({"chips": ("Ascend310P3",)}, "the chip Ascend310P3 is not supported"),
        ({"chips": ("Ascend910B",)}, "the chip Ascend910B is not supported"),
    ],
)
def test_each_lack_has_its_own_reason(machine, lack, reason):
    assert reason in machine(**lack)


def test_all_missing_software_is_named_at_once(machine):
    reason = machine(torch_npu=False, cann=False, compilers=(), files=())
    assert all(part in reason for part in ("torch_npu", "CANN is not", "tilelang-ascend"))


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"chips": ("Ascend910_9382",)},
        {"compilers": ("tilelang",), "cxx": "GLIBCXX_3.4.30"},
        {"compilers": ()},
        {"tools": ("bisheng",), "files": ("language/ascend_tile.py", WRAPPER)},
    ],
    ids=["A2", "A3", "a source build", "a checkout on the path", "a built wrapper"],
)
def test_a_complete_machine_passes(machine, parts):
    assert machine(**parts) is None


def test_the_loaded_cxx_library_is_found():
    assert b"GLIBCXX_3.4.21" in fork._cxx_library().read_bytes()


def test_npu_is_refused_here_and_the_backend_stays():
    before = tileops.get_backend()
    with pytest.raises(tileops.BackendUnavailableError, match="'ascend' cannot run: torch_npu"):
        tileops.set_backend("npu")
    assert tileops.get_backend() == before
