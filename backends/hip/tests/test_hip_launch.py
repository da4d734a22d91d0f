"""A real code object is loaded and launched by TileLang's runtime, on a mock of ROCm's."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.compile

STREAM = 0x7F12_3456_789A
CALL = f"""
import ctypes, torch, tvm_ffi
from tileops_core.routing import describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_hip.kernels import CDNA
from tileops_hip.target import HipTarget

def on_rocm(x):
    if not isinstance(x, torch.Tensor):
        return x
    capsule, pointer_in = torch.to_dlpack(x), ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    # A DLTensor starts with its data's address, and then its type of device. ROCm is 10.
    ctypes.c_int32.from_address(pointer_in(capsule, b"dltensor") + 8).value = 10
    return tvm_ffi.from_dlpack(capsule)

class Pretending(HipTarget):
    def load(self, program):
        loaded = super().load(program)
        return loaded._replace(function=lambda *given: loaded.function(*map(on_rocm, given)))

spec, target = SPECS["rms_norm"], Pretending(304, 65536, "gfx942")
x, weight, out = (torch.ones(shape).bfloat16() for shape in ((77, 4096), 4096, (77, 4096)))
call = describe_call(spec, *spec.split(dict(x=x, weight=weight, eps=0.25, weight_offset=3.0)))
kernel = RecipeKernel(spec.name, *CDNA[spec.name], lambda device: target)
launch = kernel.launcher(call, kernel.configs(call)[0])
with tvm_ffi.use_raw_stream(tvm_ffi.device("rocm:0"), {STREAM}):
    launch(x, weight, out)
print(*(tensor.data_ptr() for tensor in (x, weight, out)))
"""


def test_the_stream_and_each_argument_reach_the_kernel(rocm, tmp_path):
    source = Path(__file__).with_name("mock_runtime.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libamdhip64.so"], check=True
    )
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", CALL], cwd=tmp_path, env=variables)

    # The code object itself says where each argument must lie.
    readelf = [rocm / "llvm/bin/llvm-readelf", "--notes", tmp_path / "code.hsaco"]
    notes, given = subprocess.check_output(readelf, text=True), (tmp_path / "arguments.bin")
    declared = re.findall(r"\.offset: +(\d+)\s+\.size: +\d+\s+\.value_kind: +(\w+)", notes)

    def found(kind, form):
        offsets = (int(offset) for offset, its_kind in declared if its_kind == kind)
        return {struct.unpack_from(form, given.read_bytes(), offset)[0] for offset in offsets}

    assert found("global_buffer", "Q") == set(map(int, printed.split()))
    assert found("by_value", "f") >= {0.25, 3.0} and 77 in found("by_value", "i")
    name, blocks, threads, stream = (tmp_path / "launch.txt").read_text().split()
    assert re.search(rf"\.name: +{name}\n", notes) and "gfx942" in notes
    assert re.search(rf"\.max_flat_workgroup_size: +{threads}\n", notes)
    assert 0 < int(blocks) <= 77 and int(stream) == STREAM
