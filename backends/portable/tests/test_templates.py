"""A plugin's formula gets what the tutorial promises."""

import pytest
import torch

from tileops_core.plan import Plan
from tileops_core.routing import Route, describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_hip.probe import missing_host_tools
from tileops_hip.target import EMULATED
from tileops_portable.authoring import ElementwiseOperator, RowOperator
from tileops_portable.interpreter import INTERPRETER


def every_function(math, x, eps):
    size = math.abs(x) + eps
    positive = math.log(size) + math.sqrt(size) + math.rsqrt(size) + math.exp(-size)
    bounded = math.erf(x) + math.sigmoid(x) + math.tanh(x) + math.min(math.max(x, -size / 2), eps)
    return math.where(x > 0, positive, bounded)


class InPyTorch:
    max, min = staticmethod(torch.maximum), staticmethod(torch.clamp_max)

    def __getattr__(self, name):
        return getattr(torch, name)


class Elements(ElementwiseOperator):
    name, arguments = "elements", ("x", "eps")
    formula = staticmethod(lambda *given: [every_function(*given)])


class Rows(RowOperator):
    """Its term is not 0 for the zeros that lie past a row's end."""

    name, arguments = "rows", ("x", "eps")
    term = staticmethod(lambda math, x, eps: math.sigmoid(x) + eps)
    result = staticmethod(lambda math, total, x, eps: x * eps / total)


EXPECTED = {
    Elements: lambda x, eps: every_function(InPyTorch(), x, eps),
    Rows: lambda x, eps: x * eps / (x.sigmoid() + eps).sum(-1, keepdim=True),
}


@pytest.mark.parametrize("recipe", EXPECTED, ids=lambda recipe: recipe.name)
@pytest.mark.parametrize(
    "target", [INTERPRETER, pytest.param(EMULATED, marks=pytest.mark.compile)], ids=["cpu", "amd"]
)
def test_one_program_serves_each_value_of_an_option(recipe, target, missing_toolchain):
    if target is EMULATED and (missing := missing_host_tools()):
        missing_toolchain(missing)
    spec, programs = SPECS["rms_norm"], set()  # Any op with one tensor and a number would do.
    kernel = RecipeKernel(spec.name, recipe, lambda device: target)
    x = torch.randn(5, 111, generator=torch.Generator().manual_seed(0))
    for eps in (0.25, 0.5, 1):
        tensors, options = spec.split({"x": x, "eps": eps})
        call = describe_call(spec, tensors, options)
        (out,) = Plan(spec, Route(call, "test", kernel, {})).run(tensors)
        torch.testing.assert_close(out, EXPECTED[recipe](x.double(), eps).float())
        programs.update(kernel.steps(call, kernel.configs(call)[0]).programs)
    assert len(programs) == 1
