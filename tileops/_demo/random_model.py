"""A language model with random weights, and twins that share them."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from tileops_core.errors import CommandError

# Sharpens attention. Near-uniform weights average to nothing, and would hide a wrong kernel.
_QUERY_GAIN = 2.0


def random_weights(
    sizes: Mapping[str, Any], tokens: int, device: torch.device
) -> dict[str, Tensor]:
    """bfloat16 weights, made on the device, under which every layer's output is of order 1."""
    skeleton = _skeleton(sizes)
    counts = [weight.numel() for weight in skeleton.parameters()]
    # The float32 run is the peak: one widened weight, and one layer's activations.
    needed = 2 * sum(counts) + 4 * (max(counts) + _activations(skeleton.config, tokens))
    _require_memory(needed, skeleton.config, tokens, device)
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, meta in skeleton.named_parameters():
        if meta.dim() == 1:
            mean, deviation = 1.0, 0.1
        elif "embed_tokens" in name and not skeleton.config.tie_word_embeddings:
            mean, deviation = 0.0, 1.0
        else:
            mean, deviation = 0.0, meta.shape[-1] ** -0.5 * (_QUERY_GAIN if "q_proj" in name else 1)
        weight = torch.empty(meta.shape, dtype=torch.bfloat16, device=device)
        weights[name] = weight.normal_(mean, deviation, generator=generator)
    return weights


def stock_model(sizes: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Any:
    """A stock model that uses `weights` in place. It may have fewer layers than they do."""
    model = _skeleton(sizes)
    own = {name: weights[name] for name, _ in model.named_parameters()}
    model.load_state_dict(own, strict=False, assign=True)
    model.tie_weights()
    rotary = type(model.model.rotary_emb)  # Its buffers are not in the state dict.
    model.model.rotary_emb = rotary(model.config).to(model.device)
    return model.eval().requires_grad_(False)


def float32_model(sizes: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Any:
    """The same model in float32, widening one weight at a time to save memory."""
    model = stock_model(sizes, weights)
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output.float())
    model.set_experts_implementation("eager")  # The others take only 16 bits.
    for module in model.modules():
        matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
        if matrices and not isinstance(module, nn.Embedding):
            module.forward = partial(_widened, module)
    return model


def require_training_memory(sizes: Mapping[str, Any], tokens: int, device: torch.device) -> None:
    skeleton = _skeleton(sizes)
    config = skeleton.config
    # The float32 run keeps every widened weight and activation; two sets of gradients are compared.
    kept = config.num_hidden_layers * _activations(config, tokens) + 3 * tokens * config.vocab_size
    _require_memory(8 * skeleton.num_parameters() + 4 * kept, config, tokens, device)


def _widened(module: Any, *inputs: Tensor) -> Any:
    narrow = module._parameters
    module._parameters = {name: x if x is None else x.float() for name, x in narrow.items()}
    try:
        return type(module).forward(module, *inputs)
    finally:
        module._parameters = narrow


def _skeleton(sizes: Mapping[str, Any]) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**sizes), attn_implementation="sdpa"
        )


def _activations(config: Any, tokens: int) -> int:
    """The elements in a layer's MLP and scores."""
    return tokens * (4 * config.intermediate_size + 3 * config.num_attention_heads * tokens)


def _require_memory(needed: int, config: Any, tokens: int, device: torch.device) -> None:
    free = _free_bytes(device)
    if needed > free:
        raise CommandError(
            f"{config.num_hidden_layers} layers and {tokens} tokens need about "
            f"{needed / 2**30:.1f} GiB on {device.type}, and it has {free / 2**30:.1f} GiB; "
            "lower --layers or --prompt-tokens"
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":  # All of it, since the kernel counts its file cache as used.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.get_device_module(device).mem_get_info()[0]
