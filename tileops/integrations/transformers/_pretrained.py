"""Load a checkpoint, quantised or not, as a patched model.

Transformers loads the unquantised tensors, and places every module. Through its quantiser hook it
is given our layers, empty, and these are then filled one matrix at a time.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from tileops._checkpoints.formats import read_format
from tileops.integrations.transformers._patch import patch
from tileops.integrations.transformers._replacements import replacements
from tileops.integrations.transformers._shards import open_shards
from tileops.integrations.transformers._stored import Replacement

_METHOD = "tileops"
_HUB = [
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
]
_REFUSED = [
    "quantization_config",
    "distributed_config",
    "tp_plan",
    "state_dict",
    "variant",
    "gguf_file",
]
_MOST_NAMED = 5


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    strict: bool = False,
    fused_loss: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a causal language model, and `patch` it.

    A checkpoint in block FP8, GPTQ, AWQ, MXFP4 or compressed-tensors goes straight into TileOPs'
    layers, with no other package and no dense copy.

    Args:
        strict, fused_loss: as in `patch`.
        kwargs: those of `AutoModelForCausalLM.from_pretrained`, such as `dtype` and `device_map`.

    Raises:
        OSError: if a file is missing or cannot be read.
        ValueError: if a tensor is missing or does not fit, or TileOPs lacks the format.
    """
    name = os.fspath(name_or_folder)
    if "output_loading_info" in kwargs or "ignore_mismatched_sizes" in kwargs:
        raise TypeError(
            "from_pretrained takes neither output_loading_info nor ignore_mismatched_sizes: "
            "it loads every tensor, or raises"
        )
    hub = {option: kwargs[option] for option in _HUB if option in kwargs}
    config, options = _read_config(name, kwargs)
    holders = (config, config.get_text_config(decoder=True))
    fields = next(filter(None, (vars(each).get("quantization_config") for each in holders)), None)
    if fields is None:
        model = _load_whole(AutoModelForCausalLM, name, **kwargs)
    else:
        for each in holders:
            vars(each).pop("quantization_config", None)
        model = _load_quantised(name, config, fields, hub, options)
    return patch(model, strict=strict, fused_loss=fused_loss)


def _read_config(name: str, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the options that are not the configuration's, nor the hub's."""
    kept = ("dtype", "torch_dtype", "trust_remote_code", *_REFUSED)
    options = {option: kwargs[option] for option in kept if option in kwargs}
    rest = {key: x for key, x in kwargs.items() if key not in options and key != "config"}
    config = kwargs.get("config") or name
    if isinstance(config, str | os.PathLike):
        trust = kwargs.get("trust_remote_code")
        config, rest = AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust, **rest
        )
    unused = {key: x for key, x in rest.items() if key not in (*_HUB, "name_or_path")}
    return deepcopy(config), unused | options


def _load_quantised(
    name: str, config: Any, fields: Any, hub: dict[str, Any], options: dict[str, Any]
) -> Any:
    for option in _REFUSED:
        if options.pop(option, None) is not None:
            raise ValueError(f"from_pretrained does not take {option} with a quantised checkpoint")
    fields = fields.to_dict() if isinstance(fields, QuantizationConfigMixin) else fields
    stored_as = read_format(fields)
    given = options.pop("dtype", None), options.pop("torch_dtype", None), config.dtype
    dtype = next((each for each in given if each not in (None, "auto")), torch.bfloat16)
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    trust = options.pop("trust_remote_code", None)
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(
            deepcopy(config), dtype=dtype, trust_remote_code=trust
        )
    if type(outline.config) is not type(config):
        config = config.get_text_config()
    if "generation_config" not in options:
        with suppress(OSError):
            options["generation_config"] = GenerationConfig.from_pretrained(name, **hub)
    with open_shards(name, hub) as slices:
        found, dense = replacements(outline, slices, stored_as, options.get("key_mapping"))
        if not found:
            raise ValueError(f"{name} has a quantization_config, but no quantised layer")
        if any(outline.get_submodule(each) is outline.get_output_embeddings() for each in found):
            config.tie_word_embeddings = False
        request = _Request(fields, found)
        model = _load_whole(
            type(outline),
            None,
            config=config,
            state_dict=dense,
            dtype=dtype,
            quantization_config=request,
            **options,
        )
        # Transformers 5.17 checks no shape beside a quantiser.
        wanted, loaded = outline.state_dict(), model.state_dict()
        _check_shapes((key, x.shape, wanted.get(key, x).shape) for key, x in loaded.items())
        fills = [fill for each in found.values() for fill in each.fills]
        for fill in tqdm(fills, desc="Loading quantised weights"):
            fill()
    model.name_or_path = model.config.name_or_path = name
    return model


def _load_whole(kind: Any, name: str | None, **options: Any) -> Any:
    """Transformers would warn, and go on with random weights."""
    model, info = kind.from_pretrained(
        name, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    _check_shapes(info["mismatched_keys"])
    if missing := sorted(info["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {_listed(missing)}")
    if name is None:
        # Such as AWQ's factors for an activation. Whole modules that the model lacks do no harm.
        modules = dict(model.named_modules())
        if extra := [key for key in info["unexpected_keys"] if key.rpartition(".")[0] in modules]:
            raise ValueError(f"TileOPs has no place for {_listed(sorted(extra))}")
    return model


def _check_shapes(shapes: Iterable[tuple[str, torch.Size, torch.Size]]) -> None:
    for key, stored, wanted in sorted(shapes):
        if stored != wanted:
            raise ValueError(f"{key} must have shape {list(wanted)}, got {list(stored)}")


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    return ", ".join(keys[:_MOST_NAMED]) + more


class _Request(QuantizationConfigMixin):
    """Brings the layers to the hook, and then stands for the checkpoint's own configuration."""

    def __init__(self, fields: dict[str, Any], found: dict[str, Replacement]) -> None:
        self.quant_method, self.fields, self.found = _METHOD, fields, found

    def to_dict(self) -> dict[str, Any]:
        return deepcopy(self.fields)

    def __deepcopy__(self, memo: Any) -> "_Request":
        return self


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False  # The layers' packing is not the one that the configuration names.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        ours = []
        for name, replacement in self.quantization_config.found.items():
            model.set_submodule(name, replacement.module)
            ours += [re.escape(f"{name}.{key}") for key in replacement.module.state_dict()]
            # A model's initialiser reaches into a module's children.
            for module in (replacement.module, model.get_submodule(name.rpartition(".")[0])):
                module._is_hf_initialized = not module._non_persistent_buffers_set
        ignored = model._keys_to_ignore_on_load_missing or ()
        model._keys_to_ignore_on_load_missing = {*ignored, f"^(?:{'|'.join(ours)})$"}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request = self.quantization_config
        found, request.found = request.found, {}  # They hold the files, and the model keeps this.
        for name, replacement in found.items():
            hook = getattr(replacement.module, "_hf_hook", None)
            if getattr(hook, "offload", False):
                raise ValueError(f"device_map offloads {name}, but a quantised layer cannot be")
