"""Run an op's calls on kernels, with guards round the outputs, and keep the smallest failure."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tileops_conformance import generated, yardsticks
from tileops_conformance.trial import Named, Trial
from tileops_conformance.variation import RESULT_CHECKS, NotCalledError, Variation, cases_by_name
from tileops_core.cases import Check
from tileops_core.plugin import Call
from tileops_core.registry import device_of
from tileops_core.routing import Route, describe_call, has_data
from tileops_core.spec import Spec


@dataclass
class Failure:
    kind: Literal["import", "declines", "wrong", "error", "storm", "compile", "hang", "crash"]
    message: str
    call: str | None = None
    """The tensors' dtypes and shapes, and the options."""
    code: str | None = None
    """Python that makes the call's `arguments`."""

    def __str__(self) -> str:
        lines = [f"Failure ({self.kind}): {self.message}"]
        lines += [f"In {self.call}"] if self.call else []
        lines += [f"To make that call:\n\n{self.code}\n"] if self.code else []
        return "\n".join(lines)


class Judge:
    """`choose` finds a call's kernel. `announce` hears of each call before it starts."""

    def __init__(
        self,
        spec: Spec,
        device: torch.device,
        choose: Callable[[Call], Route],
        announce: Callable[[Failure], None] = lambda call: None,
    ) -> None:
        self.spec, self.device, self._choose, self.announce = spec, device, choose, announce
        self.served: list[tuple[Variation, Call]] = []
        self.declined: Counter[str] = Counter()
        self.failure: Failure | None = None
        self._smallest: tuple[int, int] | None = None

    def route(self, arguments: Named) -> Route:
        return self._choose(describe_call(self.spec, *self.spec.split(arguments)))

    def fixed(self) -> Iterator[Variation]:
        """The op's own cases of results, but for those that the device has no room or time for."""
        large = device_of(self.device).has.large_cases
        for name, case in cases_by_name(self.spec).items():
            too_large = case.kind == "huge" or (case.hardware and not large)
            if case.checks & RESULT_CHECKS and not too_large:
                yield from (Variation(self.spec.name, name, dtype) for dtype in case.dtypes)

    def search(
        self,
        starts: Sequence[Variation],
        count: int,
        seed: int,
        affordable: Callable[[Route], bool] = lambda route: True,
    ) -> None:
        """Try variations that a kernel takes."""

        def wanted(variation: Variation) -> bool:
            try:
                arguments = variation.arguments(self.device)
            except NotCalledError:
                return False
            try:
                route = self.route(arguments)
                return bool(route.kernel) and has_data(route.call) and affordable(route)
            except Exception:
                return True  # Trying the call will report this.

        if starts:
            generated.search(starts, wanted, self.fails, count, seed)

    def fails(self, variation: Variation) -> bool:
        trial = variation.trial(self.device)
        arguments = trial.arguments()
        if not has_data(describe_call(self.spec, *self.spec.split(arguments))):
            return False
        if not (variation.is_fixed or self.spec.mutates or yardsticks.can_judge(trial, arguments)):
            return False
        self.announce(about := _about(variation, trial, arguments))
        try:
            self._try(variation, trial, arguments)
        except AssertionError as error:
            about.kind, about.message = "wrong", str(error).partition("\nassert ")[0]
        except Exception as error:
            about.message = describe_error(error)
        else:
            return False
        size = generated.size_of(variation)
        if self._smallest is None or size < self._smallest:
            self._smallest, self.failure = size, about
        return True

    def _try(self, variation: Variation, trial: Trial, arguments: Named) -> None:
        route = self.route(arguments)
        if route.kernel is None:
            self.declined.update(route.declined.values())
            return
        configs = route.kernel.configs(route.call)
        every = Check.CONFIGS in trial.case.checks and variation.is_fixed
        for config in configs if every else configs[:1]:
            outputs = trial.run_guarded(arguments, route, config)
            context = f"with {config}, " if config else ""
            if self.spec.mutates:
                changed = dict(zip(self.spec.mutates, outputs, strict=True))
                trial.assert_in_place(trial.reference(arguments), changed, context)
                continue
            try:
                trial.assert_outputs(arguments, outputs, context)
            except AssertionError:
                if variation.is_fixed:
                    raise
                others = [*yardsticks.others(trial, arguments)]
                trial.assert_outputs(arguments, outputs, context, others)
            trial.assert_known(arguments, outputs)
        self.served.append((variation, route.call))


def _about(variation: Variation, trial: Trial, arguments: Named) -> Failure:
    def shown(value: object) -> str:
        if not isinstance(value, Tensor):
            return repr(value)
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"

    named = trial.spec.named(*trial.spec.split(arguments))
    given = ", ".join(f"{name}={shown(x)}" for name, x in named.items() if x is not None)
    code = (
        "import torch\nfrom tileops_conformance.variation import Variation\n"
        f"arguments = {variation!r}.arguments({trial.device.type!r})"
    )
    return Failure("error", "", f"{variation.op}({given})", code)


def describe_error(error: BaseException) -> str:
    """With the last lines that led to it."""
    return "".join(traceback.format_exception(error, limit=-2, chain=False)[1:]).strip()
