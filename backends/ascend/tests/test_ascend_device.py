"""The NPU's launcher and the fork's own build, against a made-up torch_npu and CANN.

CANN's compiler keeps only the real host function, whose launch reaches a runtime that records it.
"""

import ctypes
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tileops.backend import Call, TensorMeta
from tileops_ascend import device, fork
from tileops_ascend.kernels import KERNELS
from tileops_core.steps.recipe import RecipeKernel

pytestmark = pytest.mark.compile

CPU = torch.device("cpu")
MOCK_CANN = Path(__file__).with_name("mock_cann")


class Machine:
    """Stands for `torch_npu.npu`."""

    def __init__(self, cann):
        self.cann, self.current, self.stream, self.format = cann, None, 0x7F00_0000_0001, 2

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

    @property
    def builds(self):
        """Each one's options."""
        return [line.split() for line in (self.cann / "builds").read_text().splitlines()]

    def last_launch(self):
        """What the kernel would have received, by the names of its own parameters."""
        runtime = ctypes.CDLL(self.cann / "lib64/libruntime.so")
        runtime.last_launch.restype = ctypes.c_char_p
        pairs = re.findall(r"(\w+?)(?:_handle_raw)?=(\S+)", runtime.last_launch().decode())
        return {name: float(value) for name, value in pairs}


def load(name, path):
    spec = spec_from_file_location(name, path)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    home = shutil.copytree(MOCK_CANN, tmp_path_factory.mktemp("mock") / "cann")
    (libraries := home / "lib64").mkdir()
    command = ["g++", "-shared", "-fPIC", home / "runtime.cpp", "-o", libraries / "libruntime.so"]
    subprocess.run(command, check=True)
    for name in ("ascendcl", "tiling_api", "platform", "c_sec"):
        (libraries / f"lib{name}.a").write_text("!<arch>\n")
    return home


@pytest.fixture
def machine(lowered, toolchain, cann, tmp_path, monkeypatch):
    machine, wheel = Machine(cann), toolchain.wheels / "tilelang"
    # Starts the compiler before the cache folder moves.
    lowered("attention.programs.write_cache:write_cache")
    paths = {"TILELANG_PACKAGE_PATH": wheel, "TILELANG_TEMPLATE_PATH": str(wheel / "src")}
    modules = {
        "torch_npu": SimpleNamespace(npu=machine, get_npu_format=lambda _: machine.format),
        "tilelang": MagicMock(),
        "tilelang.env": SimpleNamespace(**paths),
        "tileops_ascend.authoring.lowering": SimpleNamespace(
            PLATFORM="A2", lower=lambda program, static: lowered(program, **static)
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    name = "tilelang.jit.adapter.libgen"
    monkeypatch.setitem(sys.modules, name, load(name, wheel / "jit/adapter/libgen.py"))
    script = f"#!{sys.executable} -I\n{(cann / 'bisheng.py').read_text()}"
    (tmp_path / "bisheng").write_text(script)
    (tmp_path / "bisheng").chmod(0o755)
    (cann / "builds").write_text("")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(cann))
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "__init__.py").touch()
    monkeypatch.setattr(fork, "folder", lambda: tmp_path)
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
    assert "--cce-aicore-arch=dav-c220" in machine.builds[0]
    assert machine.last_launch() == {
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
        assert machine.last_launch()["stream"] == machine.stream


def test_sizes_keep_64_bits_and_a_workspace_goes_by_the_cores(machine, monkeypatch):
    npu, sizes, empty = device.NPU(), [], torch.empty
    a = empty(2**32 + 40, dtype=torch.bfloat16).as_strided((2, 3, 8), (2**32 + 16, 8, 1))
    b, bias, out = (torch.ones(shape).bfloat16() for shape in ((2, 5, 8), 5, (2, 3, 5)))
    options = {"trans_a": False, "trans_b": True, "activation": None}
    launch = launcher("gemm", npu, out, options, a=a, b=b, bias=bias)
    monkeypatch.setattr(torch, "empty", lambda size, **kw: sizes.append(size) or empty(size, **kw))
    launch(a, b, bias, out)
    found = machine.last_launch()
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
    with open(tmp_path / "bisheng", "a") as compiler:
        compiler.write("# A later release.\n")
    norm(device.NPU(), x, x)
    assert len(machine.builds) == 2
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libtilelang.so").touch()
    norm(device.NPU(), x, x)
    assert len(machine.builds) == 3


def test_the_forks_wrapper_builds_and_makes_the_same_call(
    machine, toolchain, missing_toolchain, tmp_path, monkeypatch
):
    """We launch without it, but the fork's first import builds it."""
    source, folder = (
        root / "jit/adapter/cython" for root in (toolchain.wheels / "tilelang", tmp_path)
    )
    shutil.copytree(source, folder)
    (folder.parent / "__init__.py").touch()
    if reason := next(fork._lacks_for_the_first_import(folder), None):
        missing_toolchain(reason)
    imported = "".join(file.read_text() for file in folder.glob("*.py*"))
    for name in re.findall(r"^from ((?:tvm|tilelang)\S*) import", imported, re.MULTILINE):
        if not name.endswith("libgen"):
            monkeypatch.setitem(sys.modules, name, MagicMock())
    sys.modules["tilelang.contrib.cc"].get_cplus_compiler.return_value = "g++ -w"
    base = SimpleNamespace(BaseKernelAdapter=object)
    monkeypatch.setitem(sys.modules, "tilelang.jit.adapter.base", base)
    monkeypatch.setattr(sys, "path", [*sys.path])
    wrapper = load("tilelang.jit.adapter.cython.adapter", folder / "adapter.py").CythonKernelWrapper
    with monkeypatch.context() as bare:
        bare.setenv("PATH", "")  # Once it is built, the probe asks for no tool.
        assert not [*fork._lacks_for_the_first_import(folder)]

    npu, x, out = device.NPU(), torch.ones(3, 16), torch.ones(3, 16)
    launcher("softmax", npu, out, {"dim": -1}, x=x)(x, out)
    ours, (library,) = machine.last_launch(), npu._libraries.values()
    inputs = [20, x, out, 3, 16, 0, torch.finfo(torch.float32).min]
    monkeypatch.setattr(torch, "npu", MagicMock(), raising=False)
    theirs = wrapper(
        [], [], [], [MagicMock(shape=())] * len(inputs), ctypes.CDLL(library.handle._name)
    )
    theirs.set_dynamic_symbolic_map({"x_pitch": (1, 1), "out_pitch": (2, 1)}).set_ptr_map({})
    theirs.set_buffer_device_map({}).set_buffer_dtype_map({}).forward(inputs, machine.stream + 1)
    assert machine.last_launch() == ours | {"stream": machine.stream + 1}
