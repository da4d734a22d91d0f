"""Kernels run on the current stream, and read no device value on the host."""

import pytest
import torch
from torch import Tensor

from tileops_conformance.trial import Named, Trial
from tileops_core.cases import Check

pytestmark = pytest.mark.tileops_check(Check.STREAMS)

_DELAY_CYCLES = 100_000_000


def _warmed_up(trial: Trial) -> list[Named]:
    if trial.device.type != "cuda":
        pytest.skip("needs the streams and graphs of torch.cuda")
    calls = list(trial.calls())
    trial.run(calls[0])
    torch.cuda.synchronize()
    return calls


def _overwrite(arguments: Named, values: Named) -> None:
    for name, tensor in arguments.items():
        if isinstance(tensor, Tensor):
            tensor.copy_(values[name])


def test_side_stream(trial: Trial) -> None:
    arguments, later, *_ = _warmed_up(trial)
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream starts during the delay, and reads the old values.
        torch.cuda._sleep(_DELAY_CYCLES)
        _overwrite(arguments, later)
        outputs = trial.run(arguments)
    torch.cuda.synchronize()
    trial.assert_outputs(later, outputs)


def test_graph_replay(trial: Trial) -> None:
    arguments, *replays = _warmed_up(trial)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = trial.run(arguments)
    for index, later in enumerate(replays):
        _overwrite(arguments, later)
        graph.replay()
        trial.assert_outputs(later, outputs, f"in replay {index}, ")
