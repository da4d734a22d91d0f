"""What the rounding of `out` and `lse` does to the backward pass of any kind of attention."""

from typing import Any

from torch import Tensor

from tileops_core.spec import Spec


def from_saved_out(forward: Spec, backward: Spec, given: dict[str, Any]) -> tuple[Tensor, ...]:
    """Kernels sum `grad * out` over each head, and an error there acts as a gradient of `lse`
    does. An error in `lse` scales a row's probabilities, and so all that flows through it."""
    out, lse = forward.reference(**{name: given.get(name) for name in forward.parameters})
    error = (given["grad"] * (given["out"] - out)).sum(-1).mT
    grad_lse = -error if given["grad_lse"] is None else given["grad_lse"] - error
    factor = (lse - given["lse"]).nan_to_num(0, 0, 0).exp()
    felt = {"grad": given["grad"] * factor.mT[..., None], "grad_lse": grad_lse * factor}
    return backward.reference(**given | felt)
