"""Refuse a model's configuration that `tune` could not serve, before anything is built from it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from transformers.activations import ACT2CLS

from tileops.serving._models import MAX_LAYERS

_LAYER_COUNTS = re.compile(r"(num|n)_(hidden_)?layers?")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_MAX_SIZE = 1 << 24


def check_file(content: object) -> None:
    if not isinstance(content, Mapping) or "model_type" not in content:
        raise ValueError('it must be a JSON object with a "model_type"')
    check_numbers(content)


def check_numbers(fields: Mapping[Any, Any]) -> None:
    """For a config.json's content, or a configuration's `to_dict()`."""
    for name, value in fields.items():
        if name == "quantization_config" and not isinstance(value, Mapping | None):
            raise TypeError(f"{name} must be a JSON object, got {value!r}")
        if isinstance(value, Mapping):
            # A server of text builds no encoder, and labels and module names are free text.
            if re.search("text_config|rope_|_attention$", str(name)):
                check_numbers(value)
        elif value is None or isinstance(value, list):
            continue
        elif _LAYER_COUNTS.fullmatch(name):
            _check_size(name, value, MAX_LAYERS)
        elif name in _SIZES:
            _check_size(name, value, _MAX_SIZE)
        elif name.endswith(("_eps", "_epsilon")):
            _check_number(name, value, 0)
        elif name == "rope_theta":
            _check_number(name, value, 1)
        elif name == "hidden_act" and value not in ACT2CLS:
            raise ValueError(f"{name} must be one of {', '.join(ACT2CLS)}, got {value!r}")
        elif isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{name} must be a number, got nan")


def _check_number(name: str, value: Any, least: int) -> None:
    if type(value) not in (int, float) or not least <= value < math.inf:
        raise ValueError(f"{name} must be a finite number, at least {least}, got {value!r}")


def _check_size(name: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, got {value!r}")


def check_architecture(config: Any, decoder: Any) -> None:
    """It must have what the paged server's layers are made from."""
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads")
    lacking = [name for name in sizes if type(getattr(config, name, None)) is not int]
    if not hasattr(decoder, "layers"):
        lacking.append("list of `layers`")
    if lacking:
        raise ValueError(
            f"tune takes decoders that are laid out as Llama is, and {config.model_type} has no "
            f"{' and no '.join(lacking)}; run your own code inside `with tileops.autotune():`"
        )
