"""Kernels run on the current stream, and read no device value on the host."""

import pytest
from torch import Tensor

from tileops_conformance.trial import Named, Trial
from tileops_core.cases import Check

pytestmark = pytest.mark.tileops_check(Check.STREAMS)


def _warmed_up(trial: Trial) -> list[Named]:
    calls = list(trial.calls())
    trial.run(calls[0])
    trial.hardware.synchronize()
    return calls


def _overwrite(arguments: Named, values: Named) -> None:
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor):
            tensor.copy_(values[name])


def test_side_stream(trial: Trial) -> None:
    if not trial.hardware.has.streams:
        pytest.skip("the device declares no streams")
    arguments, later, *_ = _warmed_up(trial)
    with trial.hardware.late_stream():
        # A kernel on any other stream starts during the delay, and reads the old values.
        _overwrite(arguments, later)
        outputs = trial.run(arguments)
    trial.hardware.synchronize()
    trial.assert_outputs(later, outputs)


def test_graph_replay(trial: Trial) -> None:
    if trial.hardware.has.graph_class is None:
        pytest.skip("the device declares no graphs")
    arguments, *replays = _warmed_up(trial)
    outputs, replay = trial.hardware.capture(lambda: trial.run(arguments))
    for index, later in enumerate(replays):
        _overwrite(arguments, later)
        replay()
        trial.assert_outputs(later, outputs, f"in replay {index}, ")
