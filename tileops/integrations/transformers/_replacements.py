"""Match a checkpoint's quantised tensors with a model's modules, and check them all unread."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tileops._checkpoints.formats import Format
from tileops._checkpoints.schemes import Stored
from tileops.integrations.transformers._shards import Slices, dtype_of
from tileops.integrations.transformers._stored import Matrix, Replacement
from tileops.integrations.transformers._stored_experts import (
    EXPERT_PARTS,
    MXFP4_MARKS,
    Place,
    mxfp4_experts,
    stacked_experts,
)
from tileops_core.checks import FLOATS

# Each format's codes, and what only comes with codes.
_MARKS = ("qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv")
_STACKING = (["MergeModulelist(0)"], ["MergeModulelist(0)", "Concatenate(1)"])


def replacements(
    model: Any, slices: Slices, stored_as: Format, key_mapping: Mapping[str, str] | None
) -> tuple[dict[str, Replacement], Slices]:
    """By module name; and the tensors that are left for transformers. `model` is not changed."""
    locate, held = _locator(model, key_mapping), model.state_dict()
    found: dict[str, Replacement] = {}
    experts: dict[str, dict[Place, Matrix]] = defaultdict(dict)
    left = dict(slices)
    modules = _by_module(slices)
    for prefix, members in modules.items() if stored_as.mxfp4 else ():
        name = locate(f"{prefix}.down_proj_bias")[0].rpartition(".")[0]
        if members.keys() & MXFP4_MARKS and f"{name}.down_proj" in held:
            found[name] = mxfp4_experts(prefix, model.get_submodule(name), members)
            for member in members:
                del left[f"{prefix}.{member}"]
    for prefix, members in filter(lambda item: _is_quantised(item[1]), modules.items()):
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
        elif converter and number and (parameter, part) in EXPERT_PARTS and _stacks(converter):
            experts[name][parameter, part, int(number[1])] = matrix
        else:
            kind = "weight that transformers rearranges" if converter else type(module).__name__
            raise ValueError(f"{prefix} is a quantised {kind}, for which TileOPs has no layer")
        for member in members:
            del left[f"{prefix}.{member}"]
    for name, matrices in experts.items():
        found[name] = stacked_experts(name, model.get_submodule(name), matrices)
    for key in (key for key, each in left.items() if dtype_of(each) not in FLOATS):
        if (own := held.get(locate(key)[0])) is not None and own.is_floating_point():
            raise ValueError(  # Transformers would cast the codes without a word.
                f"{key} has dtype {dtype_of(left[key])}, in a layout that TileOPs does not know"
            )
    return found, left


def _by_module(slices: Slices) -> dict[str, Slices]:
    modules: dict[str, Slices] = defaultdict(dict)
    for key, each in slices.items():
        prefix, _, name = key.rpartition(".")
        modules[prefix][name] = each
    return modules


def _is_quantised(members: Slices) -> bool:
    has_codes = "weight" in members and dtype_of(members["weight"]) not in FLOATS
    return has_codes or bool(members.keys() & _MARKS)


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
    if dense.bias is None:
        matrix.drop_bias_of_zeros()
    options = {"bias": "bias" in matrix.slices, "device": "meta", "dtype": dense.weight.dtype}
    layer = matrix.scheme.empty(n, k, **options)
    for name, tensor in layer.state_dict().items():
        if getattr(layer, name) is None:  # Transformers wants each key to be an attribute.
            setattr(layer, name, tensor)

    def fill() -> None:
        layer.load_state_dict(matrix.read(n, k, layer.weight.device))

    return Replacement(layer, [fill])
