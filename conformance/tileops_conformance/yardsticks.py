"""What a generated call's error is measured by.

A fixed case was chosen so that plain PyTorch's error says how hard it is. On a generated call that
error may be infinite, or next to nothing by luck.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tileops_conformance.trial import Named, Outputs, Trial, in_float64
from tileops_conformance.variation import Variation
from tileops_core.checks import FLOATS

_NEIGHBOURS = 4


def can_judge(trial: Trial, arguments: Named) -> bool:
    """Whether the results are numbers that fit their dtypes, and plain PyTorch finds them."""
    arguments = trial.at_home(arguments)
    exact = trial.reference(in_float64(arguments))
    pairs = (
        (found.double(), right.double())
        for results in (trial.reference(arguments), _rounded(trial, arguments, exact))
        for found, right in zip(results, exact, strict=True)
    )
    return all(((found == right) | (found - right).isfinite()).all() for found, right in pairs)


def others(variation: Variation, trial: Trial, arguments: Named) -> Iterator[Outputs]:
    """Results that are as good as any kernel's need be."""
    arguments = trial.at_home(arguments)
    wide, generator = in_float64(arguments), torch.Generator().manual_seed(0)
    exact = trial.reference(wide)
    data = [
        name
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.dtype in FLOATS and name not in trial.spec.checked
    ]

    def moved(given: Named, dtype: torch.dtype) -> Named:
        """Each value by up to one rounding to `dtype`."""
        noise = {name: torch.rand(given[name].shape, generator=generator) for name in data}
        step = torch.finfo(dtype).eps
        factors = {
            n: 1 + step * (2 * x.double().to(trial.hardware.home) - 1) for n, x in noise.items()
        }
        return given | {n: (given[n] * factor).to(given[n].dtype) for n, factor in factors.items()}

    yield _rounded(trial, arguments, exact)
    if variation.forward and {"grad", "out", "lse", "grad_lse"} <= set(trial.spec.tensor_names):
        yield trial.reference(_feeling_rounded_out(variation, trial, wide))
    for _ in range(_NEIGHBOURS):
        # Kernels compute, and save their statistics, in float32.
        yield trial.reference(moved(wide, torch.float32))
        near = moved(arguments, trial.dtype)
        results = zip(exact, trial.reference(near), trial.reference(in_float64(near)), strict=True)
        yield [right.double() + _error(plain, its) for right, plain, its in results]


def _feeling_rounded_out(variation: Variation, trial: Trial, wide: Named) -> Named:
    """Attention's backward sums `grad * out` over each head, from the saved and rounded `out`.
    The error of that sum acts just as a gradient of `lse` does."""
    forward = variation.source
    named = forward.named(*forward.split(in_float64(variation.for_source(trial.hardware.home))))
    error = (wide["grad"] * (wide["out"] - forward.reference(**named)[0])).sum(-1).mT
    return wide | {"grad_lse": (0 if wide["grad_lse"] is None else wide["grad_lse"]) - error}


def _error(plain: Tensor, exact: Tensor) -> Tensor:
    return (plain.double() - exact.double()).nan_to_num(0, 0, 0)


def _rounded(trial: Trial, arguments: Named, exact: Outputs) -> Outputs:
    described = trial.spec.validate(*trial.spec.split(arguments))
    return [x.to(like.dtype) for x, like in zip(exact, described, strict=False)] or exact
