"""Which modules a fused path may skip."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

from tileops.layers._plain import forwards_of, is_plain

KNOWN = forwards_of(nn.Linear)


class Marked(torch.Tensor):
    pass


def nothing(*arguments):
    pass


CHANGES = {
    "forward_hook": lambda m: m.register_forward_hook(nothing),
    "pre_hook": lambda m: m.register_forward_pre_hook(nothing),
    "backward_hook": lambda m: m.register_full_backward_hook(nothing),
    "backward_pre_hook": lambda m: m.register_full_backward_pre_hook(nothing),
    "global_hook": lambda m: every_module.register_module_forward_hook(nothing),
    "global_pre_hook": lambda m: every_module.register_module_forward_pre_hook(nothing),
    "global_backward_hook": lambda m: every_module.register_module_full_backward_pre_hook(nothing),
    "parametrisation": lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    "pruning": lambda m: prune.identity(m, "weight"),
    "own_forward": lambda m: setattr(m, "forward", torch.relu),
    "subclass": lambda m: setattr(m, "__class__", type("Adapted", (nn.Linear,), {})),
    "tensor": lambda m: setattr(m, "weight", nn.Parameter(m.weight.data.as_subclass(Marked))),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_is_not_plain(change, compiled):
    def answer(module):
        torch.compiler.reset()

        def ask(x):
            return x + is_plain(module, KNOWN)

        run = torch.compile(ask, backend="eager", fullgraph=True) if compiled else ask
        return run(torch.zeros(())).item()

    module = nn.Linear(2, 2)
    assert answer(module) == 1
    handle = CHANGES[change](module)
    try:
        assert answer(module) == 0
    finally:
        if "global" in change:
            handle.remove()


def test_a_class_whose_forward_was_replaced_is_not_plain(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    assert not is_plain(nn.Linear(2, 2), KNOWN)
