"""Serve a call with a backend's kernels for other ops, as `Spec.compose` describes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.plugin import Call, Config, Kernel, Launcher, TensorMeta
from tileops_core.spec import Spec, Tensors


class Part(NamedTuple):
    """One call of a composition."""

    spec: Spec
    call: Call
    kernel: Kernel | None
    declined: Mapping[str, str]

    def launcher(self, choose: "Chooser") -> Callable[[Mapping[str, Any], list[Tensor]], None]:
        """For its named arguments and its outputs. Tuning needs those, so it waits for a call."""
        kernel, call = self.kernel, self.call
        assert kernel is not None
        names = [name for name in kernel.arguments if name in self.spec.tensor_names]
        default = kernel.configs(call)[0]
        launch, config = kernel.launcher(call, default), None

        def run(arguments: Mapping[str, Any], outputs: list[Tensor]) -> None:
            nonlocal launch, config
            if config is None:
                config = choose(self, self.spec.split(arguments)[0])
                if config not in (None, default):
                    launch = kernel.launcher(call, config)
            launch(*map(arguments.get, names), *outputs)

        return run


Chooser = Callable[[Part, Tensors], Config | None]
"""None keeps the default for now."""


class Composition(Kernel):
    """Made for one call, by running the spec's composition on tensors with no data."""

    name = "composition"
    deterministic = True  # If the call asks for that, so does each of its parts.

    def __init__(
        self, spec: Spec, call: Call, find: Callable[[str, Mapping[str, Any]], Part]
    ) -> None:
        self.arguments = tuple(spec.parameters)
        self.parts: list[Part] = []
        self.choose: Chooser = lambda part, tensors: None
        self._spec = spec
        made: list[Tensor] = []

        def run(op: str, **arguments: Any) -> tuple[Tensor, ...]:
            self.parts.append(part := find(op, arguments))
            outputs = tuple(map(TensorMeta.stand_in, part.call.outputs.values()))
            made.extend(outputs)
            return outputs

        inputs = {name: meta.stand_in() for name, meta in call.tensors.items()}
        results = self._compose(run, inputs, call)
        places = {id(result): index for index, result in enumerate(results)}
        self._places = [places.get(id(output)) for output in made]
        """For each output of each part, which of the call's outputs it is, if any."""

    def _compose(self, run: Any, inputs: Mapping[str, Any], call: Call) -> tuple[Tensor, ...]:
        tensors = {name: inputs.get(name) for name in self._spec.tensor_names}
        return self._spec.compose(run, **tensors, **call.options)

    def decline(self, call: Call) -> str | None:
        for part in self.parts:
            if part.kernel is None:
                return f"it needs {part.spec.name}, and {'; '.join(part.declined.values())}"
        return None

    def launcher(self, call: Call, config: Config) -> Launcher:
        launchers = [part.launcher(self.choose) for part in self.parts]
        names = self._spec.tensor_names

        def launch(*tensors: Tensor) -> None:
            remaining, places = zip(self.parts, launchers, strict=True), iter(self._places)

            def output(meta: TensorMeta) -> Tensor:
                if (place := next(places)) is not None:
                    return tensors[len(names) + place]
                return torch.empty_strided(*meta[:2], dtype=meta.dtype, device=call.device)

            def run(op: str, **arguments: Any) -> tuple[Tensor, ...]:
                part, launch_part = next(remaining)
                launch_part(arguments, outputs := [*map(output, part.call.outputs.values())])
                return tuple(outputs)

            self._compose(run, dict(zip(names, tensors, strict=False)), call)

        return launch
