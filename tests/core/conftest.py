import pytest
import torch

from tileops.backend import INTERFACE_VERSION, Backend
from tileops_core import plan, selection
from tileops_core.dispatch import OPERATORS
from tileops_core.plans import Plans
from tileops_core.reference import ReferenceKernel
from tileops_core.registry import registry
from tileops_core.specs import SPECS


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """Each test starts on `auto`, with no plans, warnings or backends of an earlier one."""
    monkeypatch.setattr(selection, "_process", ("auto", None))
    monkeypatch.setattr(plan, "_warned_fallbacks", set())
    monkeypatch.delenv("TILEOPS_CHECK", raising=False)
    for operator in OPERATORS.values():
        monkeypatch.setattr(operator, "plans", Plans())
    torch.manual_seed(0)
    yield
    registry.cache_clear()


@pytest.fixture
def right_kernel():
    """Makes a correct kernel for an op, with any attribute replaced."""

    def make(op, name="right", **attributes):
        kernel = ReferenceKernel(SPECS[op], name)
        vars(kernel).update(attributes)
        return kernel

    return make


@pytest.fixture
def add_backend(right_kernel):
    """Registers a CPU backend, by default with a correct kernel for every op."""

    def add(name, kernels=None, **fields):
        if kernels is None:
            kernels = {op: [right_kernel(op)] for op in SPECS}
        fields = {"device_type": "cpu", "auto": False, **fields}
        backend = Backend(name=name, interface_version=INTERFACE_VERSION, kernels=kernels, **fields)
        registry().add(backend)

    return add
