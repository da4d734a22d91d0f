"""The NPU's launcher, with torch_npu and CANN made up.

The library is the compiler's real host function, built to print its launch instead of making it.
"""

import ctypes
import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from tileops.backend import Call, TensorMeta
from tileops_ascend import device
from tileops_ascend.kernels import KERNELS
from tileops_core.steps.recipe import RecipeKernel

pytestmark = pytest.mark.compile

CPU = torch.device("cpu")
PRINTER = r"""
#include <cstdint>
#include <sstream>
#include <string>
static std::string launched;
extern "C" const char *last_launch() { return launched.c_str(); }
void rtGetC2cCtrlAddr(uint64_t *address, uint32_t *) { *address = 77; }
template <class T> auto number(T value) { return value; }
template <class T> auto number(T *pointer) { return uint64_t(pointer); }
template <class... T> void print(T... values) {
  std::ostringstream text;
  ((text << number(values) << ' '), ...);
  launched = text.str();
}
"""


class Machine:
    """Stands for `torch_npu.npu`, and for the fork's `LibraryGenerator`."""

    def __init__(self, folder):
        self.folder, self.current, self.stream, self.builds = folder, None, 0x7F00_0000_0001, []
        self.format = 2

    def get_device_properties(self, device):
        return SimpleNamespace(cube_core_num=20, vector_core_num=40)

    @contextmanager
    def device(self, device):
        self.current = device
        yield
        self.current = None

    def current_stream(self, device):
        assert device == self.current == CPU
        return SimpleNamespace(npu_stream=self.stream)

    def generator(self, *target):
        self.builds.append(target)
        return self

    def update_lib_code(self, source):
        (declared,) = re.findall(r"void \w+_kernel\((.*)\) \{", source)
        self.names = ["grid", "stream"] + [
            name.removesuffix("_handle_raw") for name in re.findall(r"(\w+)(?:,|$)", declared)
        ]
        host = source[source.index('extern "C" void call(') :]
        host = re.sub(r"\w+<<<(.*), nullptr, stream>>>\(", r"print(\1, stream, ", host)
        self.get_source_path().write_text(PRINTER + host)

    def compile_lib(self):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", self.get_source_path()]
        subprocess.run([*command, "-o", self.get_lib_path()], check=True)

    def get_source_path(self):
        return self.folder / "kernel.cpp"

    def get_lib_path(self):
        return self.folder / "kernel.so"

    def last_launch(self, npu):
        """What the kernel would have received, by the names of its own parameters."""
        (library,) = npu._libraries.values()
        library.handle.last_launch.restype = ctypes.c_char_p
        values = library.handle.last_launch().split()
        return dict(zip(self.names, map(float, values), strict=True))


@pytest.fixture
def machine(lowered, tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    # Starts the compiler before the cache folder moves.
    lowered("attention.programs.write_cache:write_cache")
    modules = {
        "torch_npu": SimpleNamespace(npu=machine, get_npu_format=lambda _: machine.format),
        "tilelang.jit.adapter.libgen": SimpleNamespace(LibraryGenerator=machine.generator),
        "tileops_ascend.authoring.lowering": SimpleNamespace(
            PLATFORM="A2", lower=lambda program, static: lowered(program, **static)
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    (tmp_path / "bisheng").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "__init__.py").touch()
    monkeypatch.setattr(device.fork, "folder", lambda: tmp_path)
    return machine


def launcher(op, npu, out, options, **tensors):
    def meta(tensor):
        return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    inputs = {name: meta(tensor) for name, tensor in tensors.items()}
    call = Call(op=op, device=CPU, tensors=inputs, options=options, outputs={"out": meta(out)})
    kernel = RecipeKernel(op, *KERNELS[op], lambda device: npu)
    return kernel.launcher(call, {})


def norm(npu, x, out):
    return launcher("rms_norm", npu, out, {"eps": 0.25, "weight_offset": -2}, x=x)


def test_each_argument_reaches_its_parameter(machine):
    npu, x, out = device.NPU(), torch.ones(3, 24)[:, 4:20], torch.ones(3, 16)
    norm(npu, x, out)(x, None, out)
    assert machine.builds == [("pto", "A2")]
    assert machine.last_launch(npu) == {
        **{"grid": 20, "cores": 20, "stream": machine.stream, "ffts_Addr": 77},
        **{"x": x.data_ptr(), "x_pitch": 24, "out": out.data_ptr(), "out_pitch": 16},
        **{"bias": 0, "biased": 0, "centred": 0},
        **{"weight": 0, "weighted": 0, "count": 3, "width": 16},
        **{"inverse_width": 1 / 16, "eps": 0.25, "weight_offset": -2},
    }


def test_each_launch_takes_the_stream_of_its_time(machine):
    npu, x, out = device.NPU(), torch.ones(3, 16), torch.ones(3, 16)
    launch = norm(npu, x, out)
    for machine.stream in (0x7F00_0000_0001, 0x7F12_3456_789A):
        launch(x, None, out)
        assert machine.last_launch(npu)["stream"] == machine.stream


def test_sizes_keep_64_bits_and_a_workspace_goes_by_the_cores(machine, monkeypatch):
    npu, sizes, empty = device.NPU(), [], torch.empty
    a = empty(2**32 + 40, dtype=torch.bfloat16).as_strided((2, 3, 8), (2**32 + 16, 8, 1))
    b, bias, out = (torch.ones(shape).bfloat16() for shape in ((2, 5, 8), 5, (2, 3, 5)))
    options = {"trans_a": False, "trans_b": True, "activation": None}
    launch = launcher("gemm", npu, out, options, a=a, b=b, bias=bias)
    monkeypatch.setattr(torch, "empty", lambda size, **kw: sizes.append(size) or empty(size, **kw))
    launch(a, b, bias, out)
    found = machine.last_launch(npu)
    assert (found["a"], found["a_batch"], found["b_batch"]) == (a.data_ptr(), 2**32 + 16, 40)
    # Two tiles of 32×128 float32 sums for each of 20 cores.
    assert sizes == [20 * 2 * 32 * 128 * 4] and found["unfinished"] != 0


def test_a_tensor_in_fractals_is_refused(machine):
    x, machine.format = torch.ones(3, 16), 29
    with pytest.raises(ValueError, match=r"x is in the NPU's private format 29; .*npu_format_cast"):
        norm(device.NPU(), x, x)(x, None, x)


def test_a_library_is_kept_until_cann_or_the_compiler_changes(machine, tmp_path):
    x = torch.ones(3, 16)
    for _ in range(2):
        norm(device.NPU(), x, x)
    assert len(machine.builds) == 1
    (tmp_path / "bisheng").write_text("a later release")
    norm(device.NPU(), x, x)
    assert len(machine.builds) == 2
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtilelang.so").touch()
    norm(device.NPU(), x, x)
    assert len(machine.builds) == 3
