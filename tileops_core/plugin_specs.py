"""Admit the operators that plugins bring."""

import keyword
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tileops_core.reference import REFERENCE_KERNELS, ReferenceKernel
from tileops_core.schema import check_signature
from tileops_core.spec import Spec
from tileops_core.specs import OWN_OPS, SPECS


def check_specs(specs: object) -> None:
    if not isinstance(specs, Sequence) or not all(isinstance(spec, Spec) for spec in specs):
        raise TypeError(f"tileops_specs() must return a list of Spec instances, got {specs!r}")
    for spec in specs:
        members = ("name", "infer", "reference", "flops")
        if missing := [member for member in members if not hasattr(spec, member)]:
            raise TypeError(f"{type(spec).__name__} has no {', '.join(missing)}")
        name = spec.name
        plain = isinstance(name, str) and name.isascii() and name.isidentifier()
        if not plain or keyword.iskeyword(name) or name.startswith("_"):
            raise TypeError(f"an op's name must be a public Python name in ASCII, got {name!r}")
        check_signature(spec)


def clashes(offers: Mapping[str, Sequence[Spec]]) -> dict[str, str]:
    """Why each plugin is refused that wants a name which another has too.

    Neither of two plugins wins, since a caller could then get the wrong formula in silence.
    """
    owners: dict[str, list[str]] = defaultdict(list, {name: ["TileOPs"] for name in OWN_OPS})
    for origin, specs in offers.items():
        for spec in specs:
            owners[spec.name].append(origin)
    return {
        origin: f"{' and '.join(origins)} both have an op {name!r}; rename it or uninstall one"
        for name, origins in owners.items()
        for origin in origins
        if len(origins) > 1 and origin in offers
    }


def admit(specs: Sequence[Spec]) -> None:
    for spec in specs:
        SPECS.setdefault(spec.name, spec)  # PyTorch cannot forget an op that it has registered.
        REFERENCE_KERNELS.setdefault(spec.name, [ReferenceKernel(spec)])
