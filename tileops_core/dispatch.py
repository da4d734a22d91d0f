"""The Op level: take a call to its kernel, directly or through PyTorch's dispatcher."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tileops_core import autograd, plans, torch_library
from tileops_core.errors import UnsupportedError
from tileops_core.forks import ProcessLock, no_fork
from tileops_core.plan import Plan
from tileops_core.plans import PLAIN_TYPES, Key, Plans, growing_key
from tileops_core.plugin import Config
from tileops_core.registry import registry
from tileops_core.routing import Route, describe_call, route
from tileops_core.selection import Selection, current_selection
from tileops_core.spec import Options, Spec, Tensors
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_core.torch_private import (
    FORWARD_AD,
    LEVEL,
    any_autocast_enabled,
    deterministic_algorithms,
    dispatch_mode_count,
    function_mode_enabled,
    functorch_active,
    is_alias_of,
    jit_tracing,
)
from tileops_core.tuning.choice import choose_config

_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Operator:
    """Runs one spec. Plain eager calls skip the dispatcher, which costs more than the launch."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.plans = Plans()
        self._tensor_names = spec.tensor_names
        self._registered = torch_library.register(spec, self._launch, self.run, run_by_name)

    def __call__(self, tensors: Tensors, options: Options) -> tuple[Tensor, ...]:
        if any_autocast_enabled():
            tensors = self.autocast(tensors)
        return self.run(tensors, options, current_selection())

    def autocast(self, tensors: Tensors) -> Tensors:
        return tuple(
            t.to(self.dtype_under_autocast(name, t)) if isinstance(t, Tensor) else t
            for name, t in zip(self._tensor_names, tensors, strict=True)
        )

    def dtype_under_autocast(self, name: str, tensor: Tensor) -> torch.dtype:
        """Autocast's rule for PyTorch's own products, which leaves float64 alone."""
        device_type = tensor.device.type
        eligible = name in self.spec.autocast and tensor.dtype in _AUTOCAST_DTYPES
        if eligible and device_type != "meta" and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
        return tensor.dtype

    def run(self, tensors: Tensors, options: Options, selection: Selection) -> tuple[Tensor, ...]:
        if is_compiling():
            return self._registered(tensors, options, selection)
        if FORWARD_AD[LEVEL] >= 0:
            self._refuse_tangents(tensors)
        if dispatch_mode_count() or function_mode_enabled() or functorch_active() or jit_tracing():
            return self._intercepted(tensors, options, selection)
        described = plans.describe(tensors)
        if described is None and not _are_plain(tensors):
            return self._intercepted(tensors, options, selection)
        try:  # The usual case of `_plan`, without the cost of calling it.
            plan = self.plans.get((described, options, selection, deterministic_algorithms()))
        except TypeError:
            plan = None
        plan = plan or self._plan(tensors, options, selection)
        if (described or plans.layouts(tensors))[0] and torch.is_grad_enabled():
            context = autograd.Context(self.spec, options, selection, run_by_name)
            return autograd.record(plan, context, *tensors)
        return plan.run(tensors)

    def _intercepted(
        self, tensors: Tensors, options: Options, selection: Selection
    ) -> tuple[Tensor, ...]:
        self.spec.validate(tensors, options)
        if functorch_active():
            return self.run_transformable(tensors, options, selection)
        return self._registered(tensors, options, selection)

    def plain_plan(self, tensors: Tensors, options: Options) -> Plan | None:
        """For a caller that needs no gradients. None if PyTorch must see the call."""
        modes = dispatch_mode_count() or function_mode_enabled() or functorch_active()
        if modes or jit_tracing() or any_autocast_enabled() or FORWARD_AD[LEVEL] >= 0:
            return None
        return self._plan(tensors, options, current_selection()) if _are_plain(tensors) else None

    def run_transformable(
        self, tensors: Tensors, options: Options, selection: Selection
    ) -> tuple[Tensor, ...]:
        context = autograd.Context(self.spec, options, selection, _run_transformable_by_name)
        return autograd.TransformableFunction.apply(self._registered, context, *tensors)

    def _launch(
        self, tensors: Tensors, options: Options, selection: Selection
    ) -> tuple[Tensor, ...]:
        return self._plan(tensors, options, selection).run(tensors)

    def _plan(self, tensors: Tensors, options: Options, selection: Selection) -> Plan:
        settings = (options, selection, deterministic_algorithms())
        try:
            key: Key = (plans.describe(tensors) or plans.layouts(tensors), *settings)
            if plan := self.plans.get(key):
                return plan
            shared_key = growing_key(self.spec, tensors, settings)
        except (TypeError, RuntimeError):
            self.spec.validate(tensors, options)  # Names the argument that made no key.
            raise
        if shared_key and (plan := self.plans.get(shared_key)):
            self.plans.add(key, plan)
            return plan
        return self._new_plan(tensors, options, selection, key, shared_key)

    def _new_plan(
        self,
        tensors: Tensors,
        options: Options,
        selection: Selection,
        key: Key,
        shared_key: Key | None,
    ) -> Plan:
        spec = self.spec
        with no_fork():  # A first call imports kernels, and parts of PyTorch.
            chosen = route(spec, describe_call(spec, tensors, options), selection)
        config = choose_config(spec, chosen, tensors, self.plans.clear)
        plan = Plan(spec, chosen, config)
        if config is not None:
            self.plans.add(key, plan)
            if shared_key and _serves_similar_lengths(chosen, config):
                self.plans.add(shared_key, plan)
        return plan

    def _refuse_tangents(self, tensors: Tensors) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
                raise UnsupportedError(
                    f"{self.spec.name} has no forward-mode derivative; use reverse mode"
                )


class InPlaceOperator(Operator):
    """A kernel writes behind autograd's back, so this tells autograd what changed."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._written = [spec.tensor_names.index(name) for name in spec.mutates]
        self._read = [i for i in range(len(spec.tensor_names)) if i not in self._written]

    def run(self, tensors: Tensors, options: Options, selection: Selection) -> tuple[Tensor, ...]:
        if any(isinstance(t, Tensor) and t.requires_grad for t in tensors):
            if not is_compiling():
                self.spec.validate(tensors, options)
            for target in self._targets(tensors):
                autograd.refuse_gradients_through(target, tensors, self.spec.name)
            tensors = tuple(t if t is None else t.detach() for t in tensors)
        super().run(tensors if is_compiling() else self._unaliased(tensors), options, selection)
        if not is_compiling():  # A compiled graph counts the changes to its own inputs.
            torch.autograd.graph.increment_version(self._targets(tensors))
        return ()

    def _launch(
        self, tensors: Tensors, options: Options, selection: Selection
    ) -> tuple[Tensor, ...]:
        return super()._launch(self._unaliased(tensors), options, selection)

    def _unaliased(self, tensors: Tensors) -> Tensors:
        """Copy each input that shares a target's storage, or a kernel might overwrite it first."""
        for target in self._written:
            for source in self._read:
                a, b = tensors[source], tensors[target]
                if (
                    a is not None
                    and type(a) in PLAIN_TYPES
                    and type(b) in PLAIN_TYPES
                    and is_alias_of(a, b)
                ):
                    tensors = (*tensors[:source], a.clone(), *tensors[source + 1 :])
        return tensors

    def _targets(self, tensors: Tensors) -> list[Tensor]:
        written = [tensors[index] for index in self._written]  # No `:=`, which Dynamo cannot trace.
        return [tensor for tensor in written if tensor is not None]


def _are_plain(tensors: Tensors) -> bool:
    return all(tensor is None or type(tensor) in PLAIN_TYPES for tensor in tensors)


def _serves_similar_lengths(chosen: Route, config: Config) -> bool:
    """A kernel that declined this length might take the next."""
    if chosen.declined or not isinstance(chosen.kernel, RecipeKernel):
        return False
    return chosen.kernel.serves_similar_lengths(chosen.call, config)


def run_by_name(selection: Selection, op: str, /, **arguments: Any) -> tuple[Tensor, ...]:
    operator = OPERATORS[op]
    return operator.run(*operator.spec.split(arguments), selection)


def _run_transformable_by_name(
    selection: Selection, op: str, /, **arguments: Any
) -> tuple[Tensor, ...]:
    # `torch.func.vjp` runs its backward after the transform has ended, on tensors still wrapped.
    operator = OPERATORS[op]
    return operator.run_transformable(*operator.spec.split(arguments), selection)


def find_operator(name: str) -> Operator:
    """By a name from outside, which may be a plugin's."""
    if name not in OPERATORS and name not in all_operators():
        known = [f"unknown op {name!r}; the ops are {', '.join(OPERATORS)}"]
        raise ValueError("\n".join(dict.fromkeys([*known, *registry().refusals])))
    return OPERATORS[name]


def all_operators() -> dict[str, Operator]:
    """Load the plugins, and register their ops with PyTorch."""
    registry()
    _register_new_specs()
    return OPERATORS


def _register_new_specs() -> None:
    with _registering:
        for name, spec in SPECS.items():
            if name not in OPERATORS:
                OPERATORS[name] = (InPlaceOperator if spec.mutates else Operator)(spec)


OPERATORS: dict[str, Operator] = {}
_registering = ProcessLock()
_register_new_specs()
