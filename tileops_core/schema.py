"""A spec's signature as `torch.ops.tileops.<name>` has it.

Exported programs store calls to it, so an argument never moves: the released ones come first, then
the backend and the fallback, and last those that the spec has `added` since, with their defaults.
"""

import inspect
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tileops_core.spec import Options, Spec, Tensors

_SELECTION = {"backend": "str", "fallback": "str?"}
_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",  # A plain int would compile a graph for each value.
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    tuple[int, int]: "int[]",
    tuple[int, int] | None: "int[]?",
}


def check_signature(spec: Spec) -> None:
    """Raise TypeError unless PyTorch can register it."""
    for name, parameter in spec.parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or name in _SELECTION or parameter.annotation not in _TYPES:
            types = ", ".join(map(inspect.formatannotation, _TYPES))
            raise TypeError(
                f"{spec.name} cannot take `{parameter}`: each of infer's parameters needs a name "
                f"other than {' or '.join(_SELECTION)}, and one of the types {types}"
            )
    first = tuple(spec.parameters)[: len(spec.tensor_names)]
    if not first or first != spec.tensor_names:
        raise TypeError(f"{spec.name}'s infer must take one or more tensors, and then its options")


class Schema:
    """Converts between the registered op's order of arguments and the spec's, by name."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        released = [name for name in spec.parameters if name not in spec.added]
        self.names = (*released, *_SELECTION, *spec.added)
        self._defaults = tuple(map(spec.added_defaults.get, self.names))
        ours = (*spec.parameters, *_SELECTION)
        self._in_our_order = itemgetter(*map(self.names.index, ours))
        self._places = tuple(map(ours.index, self.names))

    def __str__(self) -> str:
        spec = self._spec
        types = {name: _TYPES[p.annotation] for name, p in spec.parameters.items()} | _SELECTION
        types |= {name: f"Tensor(a{index}!)" for index, name in enumerate(spec.mutates)}
        defaults = {name: f"={_literal(value)}" for name, value in spec.added_defaults.items()}
        parameters = [f"{types[name]} {name}{defaults.get(name, '')}" for name in self.names]
        returns = ["Tensor"] * len(spec.outputs)
        return f"{spec.name}({', '.join(parameters)}) -> ({', '.join(returns)})"

    def pack(self, tensors: Tensors, options: Options, selection: Sequence[Any]) -> Sequence[Any]:
        ours = (*tensors, *options, *selection)
        return [ours[place] for place in self._places] if self._spec.added else ours

    def unpack(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Options, Any]:
        """The dispatcher drops the last arguments if they have their default values."""
        if self._spec.added:
            arguments = self._in_our_order(arguments + self._defaults[len(arguments) :])
        count = len(self._spec.tensor_names)
        options = tuple([tuple(o) if isinstance(o, list) else o for o in arguments[count:-2]])
        return arguments[:count], options, arguments[-2:]


def _literal(value: object) -> str:
    return repr(list(value) if isinstance(value, tuple) else value).removeprefix("torch.")
