"""Sizes are run-time values, both to the backend's compiler and to PyTorch's."""

from typing import Any

import pytest
import torch
from torch import Tensor

from tileops_conformance.storms import MAX_LATER_PROGRAMS, Sweep
from tileops_conformance.trial import Named, Trial
from tileops_core.cases import Check
from tileops_core.checks import FP8
from tileops_core.dispatch import OPERATORS
from tileops_core.schema import Schema
from tileops_core.selection import current_selection


@pytest.mark.tileops_check(Check.COMPILE_STORM)
def test_compile_storm(trial: Trial) -> None:
    sweep = Sweep()
    for index, arguments in enumerate(trial.calls()):
        trial.assert_outputs(arguments, trial.run(arguments), f"in call {index}, ")
        later = sweep.note(trial.route(arguments))
        assert later <= MAX_LATER_PROGRAMS, f"{later} more kernels by call {index}"


class _Model(torch.nn.Module):
    """The trial's op, with the options of its first call."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._operator = OPERATORS[trial.spec.name]
        self._options = trial.spec.split(trial.arguments())[1]
        self._targets = [trial.spec.tensor_names.index(name) for name in trial.spec.mutates]

    def forward(self, *tensors: Tensor | None) -> Any:
        return self._operator(tensors, self._options) or [tensors[i] for i in self._targets]


def _run_eagerly(trial: Trial) -> None:
    """Let a decline show as itself, before a tracer can wrap it in an error of its own."""
    for arguments in trial.calls():
        trial.run(arguments)
        if trial.has_gradients():
            trial.gradients(trial.run, arguments, trial.upstream(arguments))


@pytest.mark.tileops_check(Check.TRACING)
def test_opcheck(trial: Trial) -> None:
    _run_eagerly(trial)
    arguments = trial.arguments()
    if trial.has_gradients():
        arguments = trial.with_leaves(arguments)
    tensors, options = trial.spec.split(arguments)
    op = getattr(torch.ops.tileops, trial.spec.name).default
    checks = ["test_faketensor", "test_aot_dispatch_dynamic"]
    # PyTorch refuses this check on other devices. One registration serves them all.
    if trial.device.type in ("cpu", "cuda", "xpu"):
        checks.append("test_autograd_registration")
    # PyTorch looks for changed inputs with arithmetic that FP8 lacks. `test_values` compares bits.
    if not any(tensor is not None and tensor.dtype == FP8 for tensor in tensors):
        checks.append("test_schema")
    packed = Schema(trial.spec).pack(tensors, options, current_selection())
    torch.library.opcheck(op, tuple(packed), test_utils=checks)


@pytest.mark.tileops_check(Check.TRACING)
def test_torch_compile(trial: Trial) -> None:
    _run_eagerly(trial)
    torch.compiler.reset()
    # Inductor would only call the op, and needs a C++ compiler or Triton to do so.
    compiled = torch.compile(_Model(trial), backend="aot_eager", fullgraph=True, dynamic=True)

    def run(arguments: Named) -> Any:
        outputs = compiled(*trial.spec.split(trial.expendable(arguments))[0])
        with torch.no_grad():
            trial.assert_outputs(arguments, outputs)
        return outputs

    for arguments in trial.calls():
        if not trial.has_gradients():
            run(arguments)
        else:
            upstream = trial.upstream(arguments)
            trial.assert_gradients(arguments, upstream, trial.gradients(run, arguments, upstream))


@pytest.mark.tileops_check(Check.STREAMS)
def test_reduce_overhead(trial: Trial) -> None:
    """The op's very first call is inside torch.compile's own CUDA graphs, as in `generate`."""
    if trial.device.type != "cuda":
        pytest.skip("needs the graphs of torch.cuda")
    arguments = trial.arguments()
    trial.route(arguments).require_kernel()
    tensors = trial.spec.split(trial.expendable(arguments))[0]
    for name, tensor in zip(trial.spec.tensor_names, tensors, strict=True):
        if name in trial.spec.mutates:  # Or PyTorch would make no graph.
            torch._dynamo.mark_static_address(tensor)
    torch.compiler.reset()
    OPERATORS[trial.spec.name].plans.clear()
    compiled = torch.compile(_Model(trial), mode="reduce-overhead", fullgraph=True)
    for stage in ("the warm-up", "the capture", "a replay"):
        torch.compiler.cudagraph_mark_step_begin()
        with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
            outputs = [out.clone() for out in compiled(*tensors)]
        trial.assert_outputs(arguments, outputs, f"in {stage}, ")


@pytest.mark.tileops_check(Check.TRACING)
def test_export(trial: Trial) -> None:
    _run_eagerly(trial)
    tensors = trial.spec.split(trial.arguments())[0]
    sizes = tuple(None if t is None else [torch.export.Dim.AUTO] * t.dim() for t in tensors)
    exported = torch.export.export(_Model(trial), tensors, dynamic_shapes=(sizes,)).module()
    for arguments in trial.calls():
        outputs = exported(*trial.spec.split(trial.expendable(arguments))[0])
        trial.assert_outputs(arguments, outputs)
