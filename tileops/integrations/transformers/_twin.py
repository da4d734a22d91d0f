"""A shallow twin of a language model, to rehearse its calls on. Its weights are CPU memory that
nothing touches, and neither making nor running it draws a random number."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from tileops.serving._quantisation import Quantisation

_MOST_ZEROED = 1 << 20
"""Small buffers may be indices. Large ones are quantised weights."""


def with_fewest_layers(config: Any, layers: Sequence[nn.Module]) -> Any:
    """A copy of the configuration of those layers, cut after the first layer of each kind."""
    config = deepcopy(config)
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    kinds = [
        (kind, [weight.shape for weight in layer.parameters()])
        for kind, layer in zip(types, layers, strict=True)
    ]
    count = config.num_hidden_layers = 1 + max(map(kinds.index, kinds))
    for name, value in vars(config).items():
        if name.endswith("layer_types") and value:
            setattr(config, name, value[:count])
    return config


def twin_of(config: Any, dtype: torch.dtype, lora: Any = None) -> Any:
    """Not yet patched. `lora` is PEFT's configuration of an adapter."""
    config = deepcopy(config)
    config.tie_word_embeddings = False
    with torch.device("meta"):
        model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config).to(dtype)
        if fields := getattr(config, "quantization_config", None):
            Quantisation(fields).apply(model)
        if lora is not None:
            _adapt(model, deepcopy(lora))
    # A gradient as large as the vocabulary's would be real work, and no call of ours.
    model.get_input_embeddings().requires_grad_(False)
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        if buffer.numel() < _MOST_ZEROED:
            buffer.zero_()
    return model.eval()


def _adapt(model: Any, lora: Any) -> None:
    from peft import inject_adapter_in_model

    lora.init_lora_weights = True  # The other ways read the weights.
    inject_adapter_in_model(lora, model)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.float()  # As `get_peft_model` leaves them.


@torch.no_grad()
def generate(model: Any, tokens: torch.Tensor, padding: int, cache: Any) -> None:
    """Prefill, with that much padding before the first prompt, and decode a token."""
    batch, length = tokens.shape
    mask = tokens.new_ones(batch, length + 1)
    mask[0, :padding] = 0
    # Later releases of transformers warn of the older name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for new, seen in ((tokens, mask[:, :-1]), (tokens[:, -1:], mask)):
        model(new, attention_mask=seen, logits_to_keep=1, **{name: cache})


@torch.enable_grad()
def train(model: Any, tokens: torch.Tensor, padding: int, packed: bool = False) -> None:
    """One step, with that much padding after the first row, or with two sequences in each."""
    given = {"attention_mask": torch.ones_like(tokens)}
    given["attention_mask"][0, tokens.shape[1] - padding :] = 0
    if packed:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        given = {"position_ids": (positions % -(-len(positions) // 2)).expand_as(tokens)}
    embedded = model.get_input_embeddings()(tokens)
    embedded.requires_grad_(model.get_output_embeddings().weight.requires_grad)
    model.training = True  # For its loss. Its modules stay as they are, with no dropout.
    try:
        model(inputs_embeds=embedded, labels=tokens, use_cache=False, **given).loss.backward()
    finally:
        model.training = False
        model.zero_grad()
