"""The kernels that work along a `dim`. Unless it is the last, tensors are transposed on the way."""

from typing import Any, ClassVar

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import LOWEST, as_matrix, dense, output_matrix
from tileops_ascend.rows.tiles import VectorKernel, program, sizes, small_tiles, tiles


class _Along(VectorKernel):
    def rows(self, view: View) -> View:
        return view.movedim(self.options["dim"], -1)

    def matrices(self, step: Steps, *names: str) -> dict[str, Any]:
        """The arguments for those inputs and outputs, and their sizes."""
        found: dict[str, Any] = sizes(self.rows(self.inputs[names[0]]))
        for name in names:
            if name in self.inputs:
                found |= as_matrix(step, name, self.rows(self.inputs[name]), found["width"])
            else:
                found |= output_matrix(step, name, self.rows(self.outputs[name]), found["width"])
        return found


class Softmax(_Along):
    name, arguments = "vector_softmax", ("x", "dim")
    logarithm: ClassVar[bool] = False

    def steps(self, config: Config, step: Steps) -> None:
        given = self.matrices(step, "x", "out")
        launched = program("softmax:softmax", **tiles(self.inputs["x"].dtype, given["width"]))
        step.launch(launched, **given, logarithm=self.logarithm, lowest=LOWEST)


class LogSoftmax(Softmax):
    name, logarithm = "vector_log_softmax", True


class SoftmaxBackward(_Along):
    name, arguments = "vector_softmax_backward", ("grad", "out", "dim")
    logarithm: ClassVar[bool] = False

    def steps(self, config: Config, step: Steps) -> None:
        launched = program("softmax:softmax_backward", **small_tiles(self.inputs["out"].dtype))
        given = self.matrices(step, "grad", "out", "dx")
        step.launch(launched, **given, logarithm=self.logarithm)


class LogSoftmaxBackward(SoftmaxBackward):
    name, logarithm = "vector_log_softmax_backward", True


class Reduce(_Along):
    name, arguments = "vector_reduce", ("x", "kind", "dim", "keepdim")

    def steps(self, config: Config, step: Steps) -> None:
        kind, out = self.options["kind"], self.outputs["out"]
        sign = {"max": 1, "min": -1}.get(kind, 0)
        given = self.matrices(step, "x")
        scale = 1 / given["width"] if kind == "mean" else float(sign or 1)
        launched = program("reduce:reduce", **small_tiles(out.dtype))
        step.launch(launched, **given, out=out, sign=sign, scale=scale)


def sum_rows(step: Steps, matrix: View) -> View:
    """In float32, for another kernel."""
    sums = step.scratch("sums", matrix.shape[:1], torch.float32)
    inputs = {"x": matrix if matrix.dtype == torch.float32 else step.copy_of(matrix, torch.float32)}
    Reduce(None, inputs, {"out": sums}, {"kind": "sum", "dim": -1}).default_steps(step)
    return sums


class ReduceBackward(_Along):
    name, arguments = "vector_reduce_backward", ("grad", "out", "x", "dim")

    def steps(self, config: Config, step: Steps) -> None:
        launched = program("reduce:reduce_backward", **small_tiles(self.inputs["x"].dtype))
        own = {name: dense(step, self.inputs[name]) for name in ("grad", "out")}
        given = self.matrices(step, "x", "dx")
        step.launch(launched, **given, **own, lowest=LOWEST, highest=-LOWEST)
