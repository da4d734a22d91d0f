"""What a generated call's error is measured by.

A fixed case was chosen so that plain PyTorch's error says how hard it is. On a generated call that
error may be infinite, or next to nothing by luck.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tileops_conformance.trial import Named, Outputs, Trial, in_float64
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


def others(trial: Trial, arguments: Named) -> Iterator[Outputs]:
    """The exact results, off by the errors that no kernel need avoid. Each is another sample."""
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

    for _ in range(_NEIGHBOURS):
        near, nearer = moved(arguments, trial.dtype), moved(wide, torch.float32)
        saved = trial.spec.from_saved(**trial.spec.named(*trial.spec.split(nearer)))
        sources = (
            (_rounded(trial, near, trial.reference(near)), trial.reference(in_float64(near))),
            (saved or trial.reference(nearer), exact),  # Kernels compute in float32.
        )
        errors = zip(*(map(_error, *pair) for pair in sources), strict=True)
        yield [right.double() + sum(parts) for right, parts in zip(exact, errors, strict=True)]


def _error(found: Tensor, exact: Tensor) -> Tensor:
    return (found.double() - exact.double()).abs().nan_to_num(0, 0, 0)


def _rounded(trial: Trial, arguments: Named, exact: Outputs) -> Outputs:
    described = trial.spec.validate(*trial.spec.split(arguments))
    return [x.to(like.dtype) for x, like in zip(exact, described, strict=False)] or exact
