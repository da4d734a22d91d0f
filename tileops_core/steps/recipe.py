"""Kernels that describe their steps, and leave it to the executor to run them."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeGuard

import torch

from tileops_core.compiling.calls import call_text
from tileops_core.compiling.queue import prepare
from tileops_core.errors import BackendUnavailableError, MissingProgramError
from tileops_core.forks import no_fork
from tileops_core.plugin import Call, Config, Kernel, Launcher, Profile, TensorMeta
from tileops_core.specs import SPECS
from tileops_core.steps.executor import Loaded, make_launcher
from tileops_core.steps.steps import Program, Steps
from tileops_core.steps.views import Base, Role, View


class Loader(Protocol):
    """A device, as far as the core knows it. Only `load` and `profile` may import a compiler."""

    def load(self, program: Program) -> Loaded:
        """Compile it, or find it in the cache."""

    def profile(self, program: Program) -> Sequence[Profile]:
        """Describe each of its functions."""

    def has_rules(self) -> bool:
        """Whether the kernels' default configurations are known to be good here."""


class Recipe(ABC):
    """One kernel's answer to one call. Members that `Kernel` also has mean the same here.

    One class may serve several ops, and then lists the `arguments` of all. A recipe may run others
    as steps of its own, on any views.
    """

    name: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]
    deterministic: ClassVar[bool] = True
    asserts_bounds: ClassVar[bool] = False

    def __init__(
        self,
        target: Any,
        inputs: Mapping[str, View],
        outputs: Mapping[str, View],
        options: Mapping[str, Any],
        repeatable: bool = False,
    ) -> None:
        """`repeatable` is `Call.deterministic`."""
        self.target, self.inputs, self.outputs, self.options = target, inputs, outputs, options
        self.repeatable = repeatable
        self.prepare()

    def prepare(self) -> None:  # noqa: B027
        """Work out what `decline`, `configs` and `steps` share."""

    def decline(self) -> str | None:
        return None

    def configs(self) -> Sequence[Config]:
        return ({},)

    @abstractmethod
    def steps(self, config: Config, step: Steps) -> None:
        """Add the steps that fill the outputs."""

    def default_steps(self, step: Steps) -> None:
        for config in self.configs()[: None if step.every_config else 1]:
            self.steps(config, step)

    def rounds_cache_length(self) -> bool:
        """Whether all that it decides is the same for each length of the KV cache that rounds up
        to one multiple of `CACHE_LENGTH_STEP`. One plan then serves them all."""
        return False


class RecipeKernel(Kernel):
    """A recipe for one op, on whichever target its backend has for a device."""

    def __init__(
        self, op: str, recipe: type[Recipe], target_of: Callable[[torch.device], Loader]
    ) -> None:
        self.spec, self.recipe, self.target_of = SPECS[op], recipe, target_of
        self.name = recipe.name
        self.arguments = tuple(name for name in self.spec.parameters if name in recipe.arguments)
        self.deterministic, self.asserts_bounds = recipe.deterministic, recipe.asserts_bounds
        self._last: tuple[Call, Recipe] | None = None

    def _for(self, call: Call) -> Recipe:
        """Planning a call asks several questions in a row, which one recipe answers."""
        last = self._last
        if last is None or last[0] is not call:
            views = _views("input", call.tensors), _views("output", call.outputs)
            recipe = self.recipe(
                self.target_of(call.device), *views, call.options, call.deterministic
            )
            self._last = last = call, recipe
        return last[1]

    def decline(self, call: Call) -> str | None:
        return self._for(call).decline()

    def configs(self, call: Call) -> Sequence[Config]:
        return self._for(call).configs()

    def has_rule_for(self, device: torch.device) -> bool:
        return self.target_of(device).has_rules()

    def steps(self, call: Call, config: Config, every_config: bool = False) -> Steps:
        steps = Steps(every_config)
        self._for(call).steps(config, steps)
        return steps

    def launcher(self, call: Call, config: Config) -> Launcher:
        inputs = [name for name in self.arguments if name in self.spec.tensor_names]
        steps, target = self.steps(call, config), self.target_of(call.device)
        prepare(target, steps.programs, call)
        try:
            with no_fork():
                return make_launcher(steps, inputs, [*call.outputs], call.device, target.load)
        except MissingProgramError as error:
            name, arch, reason = error.args
            raise BackendUnavailableError(
                f"no installed bundle has the {name} program that this {call.op} call needs, and "
                f"it cannot be compiled here: {reason}. To add it, install the wheel from\n"
                f"  tileops build --arch {arch} --out . --call {shlex.quote(call_text(call))}"
            ) from None

    def profile(self, call: Call, config: Config) -> Sequence[Profile]:
        programs, target = self.steps(call, config).programs, self.target_of(call.device)
        return [profile for program in programs for profile in target.profile(program)]

    def serves_similar_lengths(self, call: Call, config: Config) -> bool:
        """Whether the launcher is right for each KV cache whose length rounds up alike."""
        if not self._for(call).rounds_cache_length():
            return False
        return all(map(self.steps(call, config).passes_whole, self.spec.kv_cache))


def _views(role: Role, metas: Mapping[str, TensorMeta]) -> dict[str, View]:
    return {
        name: View.of(Base(role, name, *meta[:3]), meta.aligned) for name, meta in metas.items()
    }


def is_recipe(found: object) -> TypeGuard[type[Recipe]]:
    return isinstance(found, type) and issubclass(found, Recipe)


Recipes = Mapping[str, Sequence[type[Recipe]]]
"""Each op's recipes, in the order to try them."""
