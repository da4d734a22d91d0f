"""Match a checkpoint's quantised tensors with a model's modules, and check them all unread."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tileops._checkpoints.formats import Format
from tileops._checkpoints.schemes import Scheme, Stored, check_experts
from tileops.integrations.transformers import _feed_forward
from tileops.integrations.transformers._derived import derived_class
from tileops.integrations.transformers._shards import Slices, dtype_of
from tileops.layers._frozen import BLOCK
from tileops.layers._moe import Experts
from tileops.layers._quantized import float_scales
from tileops_core.checks import FLOATS

# Each format's codes, and what only comes with codes.
_MARKS = ("qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv")
# The stack that each of an expert's matrices goes into, and which part of it.
_EXPERT_PARTS = {("gate_up_proj", 0), ("gate_up_proj", 1), ("down_proj", 0)}
_STACKING = (["MergeModulelist(0)"], ["MergeModulelist(0)", "Concatenate(1)"])

Place = tuple[str, int, int]
"""An expert's matrix: its stack, its part of that, and the expert."""


@dataclass
class Matrix:
    """One module of the checkpoint."""

    prefix: str
    slices: Slices
    scheme: Scheme

    def check(self, n: int, k: int, bias: Stored | None = None) -> None:
        try:
            wanted = self.scheme.stored(n, k) | ({"bias": bias} if bias else {})
        except ValueError as error:
            raise ValueError(f"{self.prefix}: {error}") from None
        for name, (shape, dtypes, optional) in wanted.items():
            key, stored = f"{self.prefix}.{name}", self.slices.get(name)
            if stored is None and not optional:
                raise ValueError(f"the checkpoint lacks {key}, which {self.scheme.name} needs")
            if stored is not None and dtype_of(stored) not in dtypes:
                known = " or ".join(map(str, dtypes))
                raise ValueError(f"{key} must have dtype {known}, got {dtype_of(stored)}")
            if stored is not None and tuple(stored.get_shape()) != shape:
                raise ValueError(
                    f"{key} must have shape {list(shape)} for a weight of {[n, k]}, "
                    f"got {stored.get_shape()}"
                )
        for name in sorted(self.slices.keys() - wanted.keys()):
            raise ValueError(f"{self.prefix}.{name} is no part of {self.scheme.name}")

    def read(self, n: int, k: int, device: torch.device) -> dict[str, Tensor]:
        tensors = {name: each[...].to(device) for name, each in self.slices.items()}
        bias = {"bias": tensors.pop("bias")} if "bias" in tensors else {}
        try:
            return self.scheme.state(tensors, n, k) | bias
        except ValueError as error:
            raise ValueError(f"{self.prefix}: {error}") from None


@dataclass
class Replacement:
    """A module on the meta device. Once it has memory, each of `fills` reads one matrix into it."""

    module: nn.Module
    fills: list[Callable[[], None]] = field(default_factory=list)


def replacements(
    model: Any, slices: Slices, stored_as: Format, key_mapping: Mapping[str, str] | None
) -> tuple[dict[str, Replacement], Slices]:
    """By module name; and the tensors that are left for transformers. `model` is not changed."""
    locate, held = _locator(model, key_mapping), model.state_dict()
    found: dict[str, Replacement] = {}
    experts: dict[str, dict[Place, Matrix]] = defaultdict(dict)
    left = dict(slices)
    for prefix, members in _quantised_modules(slices).items():
        key, converter, part = locate(f"{prefix}.weight")
        if key not in held:  # A part that this model does not build, such as a draft layer.
            continue
        name, _, parameter = key.rpartition(".")
        scheme = stored_as.scheme(prefix) or (None if converter else stored_as.scheme(name))
        if scheme is None:
            raise ValueError(f"{prefix} is quantised, but the quantization_config leaves it out")
        matrix, module = Matrix(prefix, members, scheme), model.get_submodule(name)
        number = re.search(r"\.(\d+)\.\w+$", prefix)
        if converter is None and type(module) is nn.Linear:
            found[name] = _linear(module, matrix)
        elif converter and number and (parameter, part) in _EXPERT_PARTS and _stacks(converter):
            experts[name][parameter, part, int(number[1])] = matrix
        else:
            kind = "weight that transformers rearranges" if converter else type(module).__name__
            raise ValueError(f"{prefix} is a quantised {kind}, for which TileOPs has no layer")
        for member in members:
            del left[f"{prefix}.{member}"]
    for name, matrices in experts.items():
        found[name] = _experts(name, model.get_submodule(name), matrices)
    for key in (key for key, each in left.items() if dtype_of(each) not in FLOATS):
        if (own := held.get(locate(key)[0])) is not None and own.is_floating_point():
            raise ValueError(  # Transformers would cast the codes without a word.
                f"{key} has dtype {dtype_of(left[key])}, in a layout that TileOPs does not know"
            )
    return found, left


def _quantised_modules(slices: Slices) -> dict[str, Slices]:
    modules: dict[str, Slices] = defaultdict(dict)
    for key, each in slices.items():
        prefix, _, name = key.rpartition(".")
        modules[prefix][name] = each
    return {
        prefix: members
        for prefix, members in modules.items()
        if members.keys() & _MARKS
        or ("weight" in members and dtype_of(members["weight"]) not in FLOATS)
    }


def _locator(
    model: Any, key_mapping: Mapping[str, str] | None
) -> Callable[[str], tuple[str, Any, int]]:
    """Gives a stored tensor's name in the model. If transformers would convert it, also the
    converter, and which of that one's inputs it is."""
    transforms, held = get_model_conversion_mapping(model, key_mapping), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def locate(key: str) -> tuple[str, Any, int]:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, held)
        if name not in held and key in held:
            return key, None, 0
        if pattern is None:
            return name, None, 0
        return name, by_pattern[pattern], by_pattern[pattern].source_patterns.index(pattern)

    return locate


def _stacks(converter: Any) -> bool:
    steps = [f"{type(op).__name__}({getattr(op, 'dim', '')})" for op in converter.operations]
    return steps in _STACKING


def _linear(dense: nn.Linear, matrix: Matrix) -> Replacement:
    n, k = dense.weight.shape
    matrix.check(n, k, Stored((n,), FLOATS, optional=dense.bias is None))
    # AutoGPTQ gives every layer a bias, of zeros if it had none.
    if dense.bias is None and "bias" in matrix.slices and not matrix.slices["bias"][...].any():
        matrix.slices = {name: each for name, each in matrix.slices.items() if name != "bias"}
    options = {"bias": "bias" in matrix.slices, "device": "meta", "dtype": dense.weight.dtype}
    layer = matrix.scheme.empty(n, k, **options)
    for name, tensor in layer.state_dict().items():
        if getattr(layer, name) is None:  # Transformers wants each key to be an attribute.
            setattr(layer, name, tensor)

    def fill() -> None:
        layer.load_state_dict(matrix.read(n, k, layer.weight.device))

    return Replacement(layer, [fill])


def _experts(name: str, dense: Any, matrices: dict[Place, Matrix]) -> Replacement:
    style = derived_class(type(dense))
    known = style is not None and issubclass(style, _feed_forward.Experts)
    reason = _feed_forward.Experts.obstacle(dense) if known else "its code is not Mixtral's"
    if reason:
        raise ValueError(f"TileOPs has no quantised layer for {name}: {reason}")
    count, hidden, width = dense.down_proj.shape
    try:
        scheme, *_ = [check_experts(each.scheme) for each in matrices.values()]
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if width % BLOCK[0]:  # The gate's last block would be the up projection's first.
        raise ValueError(f"{name}: FP8 experts' width must be a multiple of 128, got {width}")
    wanted = {(*part, number) for part in _EXPERT_PARTS for number in range(count)}
    for place in sorted(matrices.keys() - wanted):
        raise ValueError(f"{matrices[place].prefix} is past the model's {count} experts")
    for place in sorted(wanted - matrices.keys()):
        raise ValueError(f"the checkpoint lacks {_name_of(place, matrices)} in {scheme.name}")
    activation = _feed_forward._activation_name(dense)
    layer = Experts(count, hidden, width, activation, True, device="meta")
    layer.pow2_scale = scheme.pow2_scale
    return Replacement(layer, list(_expert_fills(layer, matrices)))


def _name_of(missing: Place, matrices: dict[Place, Matrix]) -> str:
    """By that of the same matrix in another expert."""
    like = next((each for place, each in matrices.items() if place[:2] == missing[:2]), None)
    some = (like or next(iter(matrices.values()))).prefix
    experts, _, matrix = some.rsplit(".", 2)
    return f"{experts}.{missing[2]}.{matrix}" if like else f"part of {missing[0]} in {experts}"


def _expert_fills(layer: Experts, matrices: dict[Place, Matrix]) -> Iterator[Callable[[], None]]:
    _, hidden, width = layer.down_proj.shape
    for place, matrix in matrices.items():
        sizes = (hidden, width) if place[0] == "down_proj" else (width, hidden)
        matrix.check(*sizes)
        yield partial(_fill_expert, layer, place, matrix, sizes)


def _fill_expert(layer: Experts, place: Place, matrix: Matrix, sizes: tuple[int, int]) -> None:
    stack, part, number = place
    state = matrix.read(*sizes, layer.down_proj.device)
    scales = float_scales(matrix.prefix, state["weight_scale_inv"])
    for name, tensor in ((stack, state["weight"]), (f"{stack}_scale_inv", scales)):
        getattr(layer, name)[number].split(len(tensor))[part].copy_(tensor)
