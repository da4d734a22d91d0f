"""Every kernel becomes a code object that fits its chip, and multiplies on the matrix cores."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import asdict, replace

import pytest
import torch
from tilelang import tvm
from tilelang.rocm.backend import tilelang_callback_hip_compile

import tileops
from tileops_core.cases import Inputs
from tileops_core.routing import decline_reason, describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_hip.kernels import CDNA
from tileops_hip.target import HipTarget
from tileops_portable import rows

pytestmark = pytest.mark.compile

# From AMD's instruction set manuals for CDNA 2, 3 and 4.
LDS = {"gfx90a": 65536, "gfx942": 65536, "gfx950": 163840}
ON_REQUEST = pytest.mark.skipif(
    not os.environ.get("TILEOPS_ALL_CHIPS"), reason="set TILEOPS_ALL_CHIPS=1 to compile for it"
)
CHIPS = [chip if chip == "gfx942" else pytest.param(chip, marks=ON_REQUEST) for chip in LDS]
KERNELS = [(op, recipe.name) for op, recipes in CDNA.items() for recipe in recipes]
MATRIX_OPS = ("gemm", "grouped", "conv2d", "attention", "mla_decode", "sparse_mla", "index_scores")
# How many of an op's launches multiply, if more than one. The others add up, copy or prepare.
PRODUCTS = {"attention_backward": 2, "attention_varlen_backward": 2}


def make_kernel(op, name, target):
    (recipe,) = (found for found in CDNA[op] if found.name == name)
    return SPECS[op], RecipeKernel(op, recipe, lambda device: target)


def describe(program, emulator):
    """The emulator's cache has each program's source, so it is lowered only once."""
    return json.loads(emulator.compiler().library(program)["description"]())


def telling_calls(spec, kernel):
    """The first call of the conformance suite, the widest, and the first with FP8."""
    calls = []
    for case in spec.cases():
        if case.kind in ("basic", "ragged") and not case.hardware:
            arguments = case.arguments(Inputs(case.dtypes[0], torch.device("cpu")))
            call = describe_call(spec, *spec.split(arguments))
            if decline_reason(kernel, spec, call) is None:
                calls.append(call)
    widest = max(calls, key=lambda call: call.tensors[kernel.recipe.arguments[0]].shape[-1:])
    fp8 = [call for call in calls if any(t.dtype.itemsize == 1 for t in call.tensors.values())]
    return calls[0], widest, *fp8[:1]


def compile_to(path, source, target, *flags):
    compiler = HipTarget(**asdict(target)).compiler()
    described, configs = tvm.target.Target(compiler.description()), compiler.pass_configs()
    configs["tl.device_compile_flags"] += map(shlex.quote, flags)
    path.write_bytes(tilelang_callback_hip_compile(source, described, configs))


def inspect(source, target, rocm, path):
    """Each function's metadata and instructions."""
    # Reading the headers is most of a compile, so the tests do that once for each chip.
    headers = path.parents[1] / f"{target.chip}.pch"
    if not headers.exists():
        compile_to(headers, "#include <tileops.h>", target, "-S", "-Xclang", "-emit-pch")
    compile_to(path, source, target, "-include-pch", str(headers), "-Xclang", "-fno-validate-pch")
    notes, code = (
        subprocess.check_output([rocm / "llvm/bin" / tool, option, path], text=True)
        for tool, option in (("llvm-readelf", "--notes"), ("llvm-objdump", "-d"))
    )
    assert f"amdgcn-amd-amdhsa--{target.chip}" in notes
    bodies = dict(re.findall(r"^\w+ <(\w+)>:\n((?:.+\n)+)", code, re.MULTILINE))
    for entry in notes.split("- .agpr_count")[1:]:
        fields = dict(re.findall(r"^    \.(\w+): +(\w+)$", entry, re.MULTILINE))
        yield fields, bodies[fields["name"]]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("op", "name"), KERNELS)
def test_code_object(op, name, chip, emulator, rocm, tmp_path, note_compilation):
    note_compilation("hip", chip, op)
    target = replace(emulator, shared_bytes=LDS[chip], chip=chip)
    spec, kernel = make_kernel(op, name, target)
    programs = [
        describe(program, target)
        for call in telling_calls(spec, kernel)
        for program in kernel.steps(call, kernel.configs(call)[0]).programs
    ]
    assert programs
    for source, dynamic_lds in {p["source"]: p["dynamic_lds"] for p in programs}.items():
        functions = list(inspect(source, target, rocm, tmp_path / "kernel.hsaco"))
        assert {fields["name"] for fields, _ in functions} == set(dynamic_lds)
        for fields, code in functions:
            assert fields["wavefront_size"] == "64"
            assert (
                int(fields["group_segment_fixed_size"]) + dynamic_lds[fields["name"]] <= LDS[chip]
            )
            assert fields["vgpr_spill_count"] == fields["private_segment_fixed_size"] == "0"
            assert not re.search(r"v_\w+_[bf][pf]8", code), "on gfx942 that would be FNUZ"
        if spec.name.startswith(MATRIX_OPS):
            products = [code for _, code in functions if "v_mfma_f32_16x16x16" in code]
            assert len(products) >= PRODUCTS.get(spec.name, 1)
            # Eight FP8 values widen to one vector.
            load = "global_load_dwordx2" if op == "gemm_fp8" else "global_load_dwordx4"
            assert all(load in code for code in products)


def test_a_profile_agrees_with_the_code_object(emulator, rocm, tmp_path):
    target = HipTarget(**asdict(emulator))
    spec, kernel = make_kernel("gemm", "tiled_gemm", target)
    call = telling_calls(spec, kernel)[0]
    config = kernel.configs(call)[0]
    profiles = {profile.name: profile for profile in kernel.profile(call, config)}
    product = max(profiles.values(), key=lambda profile: profile.shared_bytes)
    assert 2 * config["block_m"] * config["block_k"] < product.shared_bytes <= LDS["gfx942"]
    for fields, _ in inspect(product.source, target, rocm, tmp_path / "kernel.hsaco"):
        profile = profiles[fields["name"]]
        assert profile.spilled_bytes == int(fields["private_segment_fixed_size"])
        # The code object's count includes padding, up to where the accumulators start.
        assert 0 <= int(fields["vgpr_count"]) - profile.registers < 4


def test_too_much_lds_is_refused_before_a_launch(emulator):
    spec, kernel = make_kernel("gemm", "tiled_gemm", emulator)
    call = telling_calls(spec, kernel)[0]
    with pytest.raises(tileops.UnsupportedError, match=r"needs \d+ bytes .* has 65536"):
        kernel.launcher(call, {**kernel.configs(call)[0], "block_k": 512})


def test_the_devices_library_builds_loads_and_holds_the_emulated_source(emulator, rocm, tmp_path):
    static = {"dtype": "bfloat16", "x_dtype": "bfloat16", "kind": "relu", "vector": 8}
    program = rows.program("activation_backward:activation_backward", **static)
    compiler = HipTarget(**asdict(replace(emulator, processors=304))).compiler()
    compiled = compiler.compile(compiler.trace(program))
    assert compiled.kernel_source == describe(program, emulator)["source"]

    compiler.export(compiled, tmp_path / "kernel.so")
    assert b"amdgcn-amd-amdhsa--gfx942" in (tmp_path / "kernel.so").read_bytes()
    x = torch.ones(8, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="expected rocm"):
        compiler.load(program)(x, x, x)
