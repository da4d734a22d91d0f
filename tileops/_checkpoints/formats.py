"""Read a `quantization_config`: which scheme stores which module."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tileops._checkpoints.schemes import AWQ, GPTQ, Float8, PackQuantized, Scheme
from tileops_core.specs.int4.packing import GROUP_STEP

Fields = Mapping[str, Any]
Rule = tuple[re.Pattern[str], Scheme | None]

_EVERY_MODULE = re.compile("")
_BLOCK = [128, 128]


@dataclass(frozen=True)
class Format:
    rules: tuple[Rule, ...]
    """The first that matches the start of a module's name decides."""
    mxfp4: bool = False
    """Whether experts are in MXFP4, as gpt-oss's. No other module is then quantised."""

    def scheme(self, module: str) -> Scheme | None:
        """How that module is stored if it is quantised, which only the tensors can tell."""
        return next((scheme for names, scheme in self.rules if names.match(module)), None)

    @property
    def usual(self) -> Scheme | None:
        """The scheme of the most general rule."""
        return next((scheme for _, scheme in reversed(self.rules) if scheme), None)


def read_format(fields: object) -> Format:
    """Raises ValueError, with the field's name, for anything that TileOPs cannot honour."""
    try:
        fields = _object("it", fields)
        method = _choice(fields, ("quant_method",), *_READERS, needed=True)
        return Format(tuple(_READERS[method](fields)), mxfp4=method == "mxfp4")
    except ValueError as error:
        raise ValueError(f"cannot use the quantization_config: {error}") from None


def _fp8(fields: Fields) -> list[Rule]:
    _choice(fields, ("weight_block_size",), _BLOCK, needed=True)
    _choice(fields, ("fmt",), "e4m3")
    _choice(fields, ("activation_scheme",), "dynamic")
    pow2_scale = _choice(fields, ("scale_fmt",), "float", "ue8m0") == "ue8m0"
    return [(_EVERY_MODULE, Float8("weight_scale_inv", pow2_scale=pow2_scale))]


def _gptq_scheme(fields: Fields) -> Scheme:
    _check_int4(fields)
    _choice(fields, ("is_marlin_format",), False)
    stored = _choice(fields, ("checkpoint_format", "format"), "gptq", "gptq_v2")
    return GPTQ(_group_size(fields), bool(fields.get("desc_act")), 2 if stored == "gptq_v2" else 1)


def _awq_scheme(fields: Fields) -> Scheme:
    _check_int4(fields)
    _choice(fields, ("version", "checkpoint_format", "format"), "gemm")
    if fields.get("backend") == "llm-awq":
        raise ValueError("backend is 'llm-awq', whose packing is not AutoAWQ's")
    return AWQ(_group_size(fields))


def _check_int4(fields: Fields) -> None:
    _choice(fields, ("bits",), 4, needed=True)
    _choice(fields, ("pack_dtype",), "int32")
    _check_absent(fields, "rotation")


def _with_overrides(read: Callable[[Fields], Scheme]) -> Callable[[Fields], list[Rule]]:
    """GPTQModel's `dynamic` maps patterns to changed fields. `-:` leaves a module out."""

    def rules(fields: Fields) -> list[Rule]:
        usual, found = read(fields), []
        for key, changes in _object("dynamic", fields.get("dynamic") or {}).items():
            try:
                changed = {**fields, **_object("it", changes or {})}
                scheme = None if key.startswith("-:") else read(changed)
                found.append((_pattern(re.sub("^[-+]:", "", key)), scheme))
            except ValueError as error:
                raise ValueError(f"in dynamic[{key!r}], {error}") from None
        return [*found, (_EVERY_MODULE, usual)]

    return rules


def _compressed_tensors(fields: Fields) -> list[Rule]:
    _check_absent(fields, "kv_cache_scheme", "transform_config")
    _choice(_object("sparsity_config", fields.get("sparsity_config") or {}), ("format",), "dense")
    _choice(fields, ("quantization_status",), "compressed", "frozen")
    schemes: dict[str, Scheme] = {}
    for name, group in _object("config_groups", fields.get("config_groups")).items():
        try:
            scheme = _group_scheme({"format": fields.get("format"), **_given("it", group)})
            schemes |= dict.fromkeys(_names("targets", group.get("targets")), scheme)
        except ValueError as error:
            raise ValueError(f"in config_groups[{name!r}], {error}") from None
    if not schemes:
        raise ValueError("config_groups has no targets")
    # Its makers' order: whole names, then patterns, then classes.
    targets = sorted(schemes, key=lambda name: (name == "Linear", name.startswith("re:"), name))
    ignored = [(_target(name), None) for name in _names("ignore", fields.get("ignore") or [])]
    return [*ignored, *((_target(name), schemes[name]) for name in targets)]


def _group_scheme(group: Fields) -> Scheme:
    stored = _choice(group, ("format",), "pack-quantized", "float-quantized", needed=True)
    _check_absent(group, "output_activations")
    weights = _object("weights", group.get("weights"))
    if stored == "pack-quantized":
        _check_absent(group, "input_activations")
        _check_numbers(weights, "int", 4)
        by_group = _choice(weights, ("strategy",), "group", "channel", needed=True) == "group"
        return PackQuantized(
            _group_size(weights) if by_group else -1,
            shuffled=weights.get("actorder") in (True, "group", "dynamic"),
            symmetric=_choice(weights, ("symmetric",), True, False),
        )
    inputs = _object("input_activations", group.get("input_activations"))
    for each in (weights, inputs):
        _check_numbers(each, "float", 8)
        _choice(each, ("symmetric",), True)
    _choice(inputs, ("dynamic",), True, needed=True)
    per_channel = _choice(weights, ("strategy",), "channel", "block", needed=True) == "channel"
    _choice(inputs, ("strategy",), "token" if per_channel else "group", needed=True)
    if not per_channel:
        _choice(weights, ("block_structure",), _BLOCK, needed=True)
        _choice(inputs, ("group_size",), _BLOCK[1], needed=True)
    return Float8("weight_scale", per_channel)


def _check_numbers(fields: Fields, kind: str, bits: int) -> None:
    _choice(fields, ("type",), kind, needed=kind != "int")
    _choice(fields, ("num_bits",), bits, needed=True)


def _target(name: str) -> re.Pattern[str]:
    if name.startswith("re:"):
        return _pattern(name.removeprefix("re:"))
    return _EVERY_MODULE if name == "Linear" else re.compile(f"{re.escape(name)}$")


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression: {error}") from None


def _choice(fields: Fields, names: tuple[str, ...], *known: Any, needed: bool = False) -> Any:
    """The value under any of a field's names. By default it is the first that is known."""
    found = []
    for name in [name for name in names if needed or fields.get(name) is not None]:
        given = fields.get(name)
        found.append(given.lower() if isinstance(given, str) else given)
        if found[-1] not in known:
            raise ValueError(f"{name} must be {' or '.join(map(repr, known))}, got {given!r}")
        if found[-1] != found[0]:
            raise ValueError(f"{name} is {given!r}, but its other name says {found[0]!r}")
    return found[0] if found else known[0]


def _group_size(fields: Fields) -> int:
    size = fields.get("group_size", 128)
    if type(size) is not int or (size != -1 and (size < 1 or size % GROUP_STEP)):
        raise ValueError(f"group_size must be a multiple of {GROUP_STEP}, or -1, got {size!r}")
    return size


def _check_absent(fields: Fields, *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise ValueError(f"TileOPs cannot honour {name}, which is {fields[name]!r}")


def _object(name: str, value: object) -> Fields:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a JSON object, got {value!r}")
    return value


def _given(name: str, value: object) -> Fields:
    return {key: each for key, each in _object(name, value).items() if each is not None}


def _names(name: str, value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError(f"{name} must be a list of names, got {value!r}")
    return value


_READERS: dict[str, Callable[[Fields], list[Rule]]] = {
    "fp8": _fp8,
    "gptq": _with_overrides(_gptq_scheme),
    "awq": _with_overrides(_awq_scheme),
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda fields: [],
}
