"""Every kernel compiles, within its card's shared memory and to the instructions it is meant to."""

import os
import re
import subprocess
import sys

import pytest
import torch

import tileops
from tileops_core.cases import Inputs
from tileops_core.routing import decline_reason, describe_call
from tileops_core.specs import SPECS
from tileops_cuda.kernels import HOPPER_KERNELS
from tileops_portable import OPS
from tileops_portable.kernels import KERNELS

pytestmark = pytest.mark.compile

# Processors, shared memory and capability. An RTX 4090 has the least memory of any card.
CARDS = {"sm_80": (108, 99 << 10, (8, 0)), "sm_90a": (132, 227 << 10, (9, 0))}
OP_OF = {key: op for op, keys in OPS.items() for key in keys}
MATRIX_OPS = ("gemm", "attention")


def first_accepted_call(kernel, op):
    spec = SPECS[op]
    for case in spec.cases():
        if case.kind in ("basic", "ragged") and not case.hardware:
            arguments = case.arguments(Inputs(torch.bfloat16, torch.device("cpu")))
            call = describe_call(spec, *spec.split(arguments))
            if decline_reason(kernel, spec, call) is None:
                return call
    pytest.fail(f"no case of {op} reaches {kernel.name}")


def compile_default(kernel_type, target, call=None, op=None):
    kernel = kernel_type(lambda device: target)
    call = call or first_accepted_call(kernel, op)
    kernel.launcher(call, kernel.configs(call)[0])
    (cubin,) = target.binaries
    return cubin


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("key", KERNELS)
def test_portable_kernel_keeps_to_ampere_instructions(key, arch, compiling_target, disassemble):
    target = compiling_target(*CARDS[arch])
    code = disassemble(compile_default(KERNELS[key], target, op=OP_OF[key]))
    assert f"code for {arch}" in code
    assert not re.search("HGMMA|UTMA", code)
    if OP_OF[key].startswith(MATRIX_OPS):
        assert "HMMA" in code
        assert re.search(r"LDGSTS\S*\.128", code), "tiles do not load in asynchronous vectors"


@pytest.mark.parametrize("op", HOPPER_KERNELS)
def test_hopper_kernel_overlaps_its_products(op, compiling_target, disassemble):
    code = disassemble(
        compile_default(HOPPER_KERNELS[op], compiling_target(*CARDS["sm_90a"]), op=op)
    )
    assert "UTMALDG" in code and "USETMAXREG" in code
    # Where ptxas cannot prove an overlap safe, it quietly waits after every WGMMA.
    assert code.count("HGMMA") > code.count("WARPGROUP.DEPBAR")
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code


@pytest.mark.parametrize("key", ["attention", "decode", "attention_backward"])
def test_the_widest_heads_fit_the_smallest_card(key, compiling_target):
    q = torch.empty(1, 8, 8, 256, dtype=torch.bfloat16)
    arguments = {"q": q, "k": q[:, :, :1], "v": q[:, :, :1], "grad": q, "out": q}
    spec = SPECS[OP_OF[key]]
    call = describe_call(spec, *spec.split({**arguments, "lse": torch.empty(1, 8, 8)}))
    assert compile_default(KERNELS[key], compiling_target(*CARDS["sm_80"]), call)


def test_too_much_shared_memory_is_refused_before_a_launch(compiling_target):
    kernel = KERNELS["gemm"](lambda device: compiling_target(*CARDS["sm_80"]))
    call = first_accepted_call(kernel, "gemm")
    with pytest.raises(tileops.UnsupportedError, match=r"needs \d+ bytes of shared memory"):
        kernel.launcher(call, {**kernel.configs(call)[0], "stages": 8})


def test_a_second_process_compiles_nothing(nvcc, tmp_path):
    script = (
        "import tileops\n"
        "from tileops_cuda.target import CudaTarget\n"
        "from tileops_portable.rows.activation_backward import activation_backward\n"
        "CudaTarget(108, 99 << 10, (8, 0)).load(\n"
        "    activation_backward, dtype='float16', x_dtype='float16', kind='relu', vector=8)\n"
        "print(*tileops.cache_info())"
    )
    environment = {**os.environ, "TILEOPS_CACHE_DIR": str(tmp_path)}
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        for _ in range(2)
    ]
    assert runs == ["1 0 0\n", "0 1 0\n"]
