"""Lower a portable tile program to HIP, around what TileLang 0.1.16 lacks there."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi
from tilelang import tvm
from tilelang.backend.module import create_backend_context
from tilelang.engine.lower import (
    device_codegen,
    device_codegen_without_compile,
    host_codegen,
    lower_to_host_device_ir,
)
from tilelang.engine.param import CompiledArtifact

tirx = tvm.tirx
_POSTPROCESS = "tilelang_callback_hip_postproc"
# One comes without a device, and the other for every MFMA whose operand is read across its rows.
_IDLE_WARNINGS = re.compile(rb"Unable to detect ROCm version|T.vectorized loop over `local_id`")


def lower(program: Any, target: Any, with_code_object: bool) -> Any:
    """`tilelang.lower`, with this module's repairs between its passes and its code generator."""
    context = create_backend_context(target, None, "auto")
    host, device, parameters, *_ = lower_to_host_device_ir(program, context)
    for name, kernel in list(device.functions.items()):
        body = tirx.stmt_functor.ir_transform(
            kernel.body, None, _repair, ["tirx.BufferLoad", "tirx.Evaluate"]
        )
        device[name] = kernel.with_body(body)
    generate = device_codegen if with_code_object else device_codegen_without_compile
    with _own_headers():
        kernels = generate(device, context)
    library = host_codegen(host, context)
    library.import_module(kernels)
    return CompiledArtifact(library, device, parameters, kernels.inspect_source(), rt_mod=library)


@contextmanager
def without_idle_warnings() -> Iterator[None]:
    """TileLang's C++ has no log level. The rest of the standard error comes out afterwards."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            held.seek(0)
            original.writelines(line for line in held if not _IDLE_WARNINGS.search(line))


def _repair(node: Any) -> Any:
    if isinstance(node, tirx.BufferLoad):
        return _show_alignment(node)
    prefetch = isinstance(node.value, tirx.Call) and node.value.op.name == "tl.prefetch_l2"
    return tirx.Evaluate(0) if prefetch else None  # CDNA has no such hint.


def _show_alignment(load: Any) -> Any:
    """The vectoriser has proved from the program's assumptions that a vector is aligned. The HIP
    generator asks again without them, and would take the load apart, or fail."""
    ramp = load.indices[0]
    if not isinstance(ramp, tirx.Ramp) or getattr(ramp.stride, "value", None) != 1:
        return None
    lanes = int(ramp.lanes)
    known = tvm.arith.Analyzer().modular_set(ramp.base)
    if known.coeff % lanes == 0 and known.base % lanes == 0:
        return None
    vectors = tirx.call_pure_extern(ramp.base.dtype, "whole_vectors", ramp.base, lanes)
    return tirx.BufferLoad(load.buffer, [tirx.Ramp(vectors * lanes, ramp.stride, lanes)])


@contextmanager
def _own_headers() -> Iterator[None]:
    """TileLang's hook is global, so it is set only while one of our programs needs it."""
    previous = tvm_ffi.get_global_func(_POSTPROCESS, allow_missing=True)
    tvm_ffi.register_global_func(_POSTPROCESS, _replace_includes, override=True)
    try:
        yield
    finally:
        if previous is None:
            tvm_ffi.remove_global_func(_POSTPROCESS)
        else:
            tvm_ffi.register_global_func(_POSTPROCESS, previous, override=True)


def _replace_includes(source: str, target: Any) -> str:
    # FP8 products would read the bits as FNUZ on gfx942.
    assert not re.search(r"mfma\w+_(fp8|bf8)", source), "widen FP8 before a product"
    return "#include <tileops.h>\n" + re.sub(r"^#include .*\n", "", source, flags=re.MULTILINE)
