"""When a patched model's call has to compile, queue the programs of its next calls too.

While that call waits, a twin rehearses its step, and then steps of other sizes. A forecast that
fails costs only time: each call still compiles whatever it lacks.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel

from tileops.integrations.transformers import _twin
from tileops.integrations.transformers._rewrite import Rewritten
from tileops_core.compiling.listing import programs_of, rehearsal
from tileops_core.compiling.queue import FORECASTS, QUEUE, Need
from tileops_core.forks import no_fork
from tileops_core.plugin import Call
from tileops_core.registry import registry

_MOST_TOKENS = 8192
_MOST_SECONDS = 10.0
"""For a model whose own code does real work in a rehearsal."""
# Products change their tiles with the number of rows. A coarse pass over all sizes comes first.
_LENGTHS = [round(12 * 1.26**step) for first in (2, 0, 1, 3) for step in range(first, 26, 4)]
_BATCHES = (2, 16, 32, 64, 128)


class Step(NamedTuple):
    batch: int
    length: int
    padded: bool


class Manner(NamedTuple):
    training: bool
    autocast: torch.dtype | None


def foresee(model: nn.Module, patch: Callable[..., Any]) -> None:
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if inner is not None and inner.can_generate():
        FORECASTS[inner] = _Forecast(patch)


class _Forecast:
    def __init__(self, patch: Callable[..., Any]) -> None:
        self._patch = patch
        self._seen: set[tuple[object, ...]] = set()

    def __call__(self, model: Any, target: Any, call: Call) -> None:
        if all(weight.device != call.device for weight in model.parameters()):
            return
        kind = call.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        manner, step = Manner(model.training, autocast), _step_of(call)
        now = dict.fromkeys([step, step._replace(padded=True)], Need.SOON)
        wanted = now | {other: Need.LIKELY for other in _other_steps() if other not in now}
        new = {s: need for s, need in wanted.items() if (target, manner, s, need) not in self._seen}
        self._seen |= {(target, manner, *each) for each in new.items()}
        if new:
            # A new thread has none of this one's modes, such as autocast or a default device.
            with no_fork(), ThreadPoolExecutor(1) as thread:
                thread.submit(self._queue, model, target, call.device, manner, new)

    def _queue(
        self, model: Any, target: Any, device: Any, manner: Manner, steps: dict[Step, Need]
    ) -> None:
        fitting = (b for b in registry().backends.values() if b.device_type == device.type)
        backend = next(b for b in fitting if b.target_of and b.target_of(device) == target)
        deadline, twin = time.monotonic() + _MOST_SECONDS, self._twin_of(model)
        for step, need in steps.items():
            calls = _calls_of(twin, manner, step)
            slow = [call for call in calls if "attention" in call.op]
            for some, urgency in ((slow, Need.SLOW), (calls, need)):
                QUEUE.add(target, programs_of(some, backend, target, configs=1), urgency)
            if time.monotonic() > deadline:
                return

    def _twin_of(self, model: Any) -> Any:
        config = _twin.with_fewest_layers(
            model.config.get_text_config(), model.get_decoder().layers
        )
        lora = next(iter(getattr(model, "peft_config", {}).values()), None)
        return self._patch(_twin.twin_of(config, model.dtype, lora), isinstance(model, Rewritten))


def _step_of(call: Call) -> Step:
    """Most calls of a step start with a tensor of `[batch, length, ...]`."""
    batch, length = (1, 1, *next(iter(call.tensors.values())).shape[:-1][:2])[-2:]
    length = min(length, _MOST_TOKENS)
    return Step(min(batch, _MOST_TOKENS // length), length, padded=False)


def _other_steps() -> Iterator[Step]:
    """The first few reach every kernel."""
    yield from (Step(1, 512, False), Step(8, 128, True), Step(1, 16, False), Step(8, 4, True))
    yield from (Step(1, length, False) for length in _LENGTHS)
    yield from (Step(batch, 8, True) for batch in _BATCHES)


def _calls_of(twin: Any, manner: Manner, step: Step) -> list[Call]:
    tokens = torch.zeros(step.batch, step.length, dtype=torch.long)
    with rehearsal() as calls, torch.autocast("cpu", manner.autocast, bool(manner.autocast)):
        if manner.training:
            _twin.train(twin, tokens, step.padded)
        else:
            _twin.generate(twin, tokens, step.padded, DynamicCache(config=twin.config))
    return calls
