"""A throwaway op: `export` saves programs with its first release, and `load` has its second."""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.testing import assert_close

from tileops_core.dispatch import Operator
from tileops_core.reference import REFERENCE, ReferenceKernel
from tileops_core.routing import describe_call, route
from tileops_core.spec import Output, Spec
from tileops_core.specs import SPECS
from tileops_core.tuning.problem import Problem


class First(Spec):
    name = "growing"

    def infer(self, x: Tensor, factor: float):
        return (Output(x.shape, x.dtype),)

    def reference(self, x, factor):
        return (x * factor,)

    def gradients(self, backward):
        return {"x": backward.grads[0] * backward.arguments["factor"]}


class Second(First):
    added = ("shift", "bias", "kind", "dtype", "pair")

    def infer(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        kind: str = "plain",
        factor: float = 1.0,
        shift: float = 0.0,
        dtype: torch.dtype = torch.float32,
        pair: tuple[int, int] = (1, 2),
    ):
        assert (kind, dtype, pair) == ("plain", torch.float32, (1, 2))
        return (Output(x.shape, x.dtype),)

    def reference(self, x, bias, factor, shift, **_):
        return (x * factor + shift + (0 if bias is None else 2 * bias),)

    def gradients(self, backward):
        return {**super().gradients(backward), "bias": 2 * backward.grads[0]}


step, folder = sys.argv[1], Path(sys.argv[2])
spec = SPECS["growing"] = First() if step == "export" else Second()
REFERENCE.kernels["growing"] = [ReferenceKernel(spec)]
operator = Operator(spec)


class Model(torch.nn.Module):
    def forward(self, x, **more):
        return operator(*spec.split({"x": x, "factor": 3.0, **more}))[0]


def check(model, expected, **more):
    leaves = [x, *(t for t in more.values() if isinstance(t, Tensor))]
    out = model(x, **more)
    assert_close(out, expected)
    assert_close(
        torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(expected.sum(), leaves)
    )


x, bias = (torch.randn(4, requires_grad=True) for _ in range(2))
call = describe_call(spec, *spec.split({"x": x, "factor": 3.0}))
tuning_key = Problem.of(route(spec, call, ("reference", None))).call
assert tuning_key == "x=float32[4] factor=float"

if step == "export":
    program = torch.export.export(Model(), (x,))
    torch.export.save(program, folder / "plain.pt2")
    torch.export.save(program.run_decompositions(), folder / "decomposed.pt2")
else:
    for name in ("plain", "decomposed"):
        program = torch.export.load(folder / f"{name}.pt2")
        assert "tileops.growing" in program.graph_module.code
        check(program.module(), 3 * x)
    for model in (Model(), torch.compile(Model(), backend="aot_eager", fullgraph=True)):
        check(model, 3 * x)
        check(model, 3 * x + 5, shift=5.0)
        check(model, 3 * x + 2 * bias, bias=bias)
