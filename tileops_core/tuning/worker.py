"""A process that builds candidates and tries them first, since one may hang or crash.

It reads pickled jobs from the process that started it, and answers each with None or a reason.
"""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from tileops_core.plan import Plan
from tileops_core.plugin import Call, Config
from tileops_core.registry import device_of, registry
from tileops_core.routing import route
from tileops_core.specs import SPECS
from tileops_core.tuning.stand_ins import filled, holding


class Job(NamedTuple):
    backend: str
    kernel: str
    call: Call
    config: Config
    values: Mapping[str, Tensor] | None = None
    """If given, the candidate also runs: on these lengths and indices, and on zeros otherwise."""


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Compilers print.
    os.nice(5)  # The user's job may be running.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Ends the process even inside a hung launch.
    registry()  # A job's op and its device may be a plugin's.
    gc.freeze()  # Collections would visit all that was imported, and take a third of the start.
    gc.enable()
    with suppress(EOFError):
        while True:
            job, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            try:
                failure = _do(job)
            except Exception as error:
                failure = f"{type(error).__name__}: {str(error)[:300]}"
            signal.setitimer(signal.ITIMER_REAL, 0)
            pickle.dump(failure, answers)
            answers.flush()


def _do(job: Job) -> str | None:
    call, spec = job.call, SPECS[job.call.op]
    device = device_of(call.device)
    device.select()
    chosen = route(spec, call, (job.backend, None))
    if chosen.require_kernel().name != job.kernel:
        return f"a new process does not find {job.kernel}; its plugin must be installed"
    plan = Plan(spec, chosen, job.config)
    if job.values is not None:
        _run(plan, call, job.values)
        device.synchronize()
        device.empty_cache()
    return None


def _run(plan: Plan, call: Call, values: Mapping[str, Tensor]) -> None:
    inputs = {
        name: holding(values[name], meta, call.device)
        if name in values
        else filled(meta, call.device, 0)
        for name, meta in call.tensors.items()
    }
    spec = SPECS[call.op]
    try:
        if values:
            tensors = tuple(map(inputs.get, spec.tensor_names))
            spec.check_values(**spec.named(tensors, tuple(call.options.values())))
    except ValueError:
        # The call's other tensors left an entry unused, as scores of -inf do, and zeros use it.
        inputs |= {name: filled(call.tensors[name], call.device, 0) for name in values}
    outputs = [filled(meta, call.device, 0) for meta in call.outputs.values()]
    plan.launch(*map(inputs.get, spec.tensor_names), *outputs)
