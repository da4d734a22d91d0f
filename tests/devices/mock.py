"""A vendor's plugin for the device of `mock_device.cc`. Its kernels are the specs' references.

`MOCK_LIBRARY` is the compiled device. `MOCK_RICH=1` gives it events, streams and graphs, and
`MOCK_OPS` lists the only ops that it has. `MOCK_FAULT` spoils its kernels.
"""

import os
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tileops.backend import Abilities, Backend, Kernel, hookimpl
from tileops_core.reference import ReferenceKernel
from tileops_core.specs import SPECS

RICH, FAULT = os.environ.get("MOCK_RICH") == "1", os.environ.get("MOCK_FAULT")


class Graph(list):
    capturing = None

    def replay(self):
        for launch in self:
            launch()


@contextmanager
def capture(graph):
    Graph.capturing = graph
    try:
        yield
    finally:
        Graph.capturing = None


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


module = SimpleNamespace(
    synchronize=lambda: None,
    device_count=lambda: 1,
    # PyTorch itself asks for these.
    is_available=lambda: True,
    current_device=lambda: 0,
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.zeros(1),
    set_rng_state=lambda state, device=None: None,
)
abilities = Abilities(large_cases=False)
if RICH:
    vars(module).update(Event=Event, device=nullcontext, Stream=object, stream=nullcontext)
    vars(module).update(MockGraph=Graph, graph=capture)
    vars(module).update(is_current_stream_capturing=lambda: Graph.capturing is not None)
    abilities = Abilities(events=True, streams=True, graph_class="MockGraph", large_cases=False)
torch.utils.rename_privateuse1_backend("mock")
torch._register_device_module("mock", module)
torch.ops.load_library(os.environ["MOCK_LIBRARY"])


launched = set()
"""The ops whose kernels have run."""


class OnTheHost(Kernel):
    name = "on_the_host"
    deterministic = True

    def __init__(self, spec):
        self._reference = ReferenceKernel(spec)
        self.arguments = self._reference.arguments

    def configs(self, call):
        return [{"pause": 0.02}, {"pause": 0}] if call.op == "layer_norm" else [{}]

    def launcher(self, call, config):
        compute = self._reference.launcher(call, config)

        def launch(*tensors):
            launched.add(call.op)
            seen = [x if x is None else torch.ops.mock_device.on_host(x.detach()) for x in tensors]
            if FAULT == "reads_lengths":
                seen = [x if x is None or x.is_floating_point() else x.clone() for x in seen]

            def work():
                time.sleep(config.get("pause", 0))
                compute(*seen)
                if FAULT == "too_large":
                    seen[-1].mul_(1.05)

            work() if Graph.capturing is None else Graph.capturing.append(work)

        return launch


@hookimpl
def tileops_backends():
    kernels = {op: [OnTheHost(SPECS[op])] for op in os.environ.get("MOCK_OPS", "").split() or SPECS}
    return [
        Backend(
            name="mock",
            interface_version=1,
            device_type="mock",
            kernels=kernels,
            abilities=abilities,
        )
    ]
