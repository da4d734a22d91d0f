"""Make the calls that a server of a model would, on random weights and as few layers as will do."""

import json
from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from tileops.cli._common import CommandError
from tileops.cli._demo import RANDOM_MODELS
from tileops.functional import add_rms_norm
from tileops.integrations.transformers import patch
from tileops.layers import GatedMLP, GroupedQueryAttention, PagedKVCache, RMSNorm


def read_config(model: str) -> Any:
    path = Path(model).expanduser()
    path = path / "config.json" if path.is_dir() else path
    try:
        if path.is_file() or path.suffix == ".json":
            config = AutoConfig.for_model(**json.loads(path.read_bytes()))
        elif model.lower() in RANDOM_MODELS:
            config = AutoConfig.for_model("llama", **RANDOM_MODELS[model.lower()])
        else:
            config = AutoConfig.from_pretrained(model)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantised; run such a model inside `with tileops.autotune():`")
        return _with_fewest_layers(config.get_text_config())
    except Exception as error:  # A configuration's own checks raise errors of many types.
        raise CommandError(f"cannot use the configuration {model!r}: {error}") from error


def _with_fewest_layers(config: Any) -> Any:
    """Up to the first layer of each kind."""
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(deepcopy(config)).get_decoder().layers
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


def steps(max_batch: int, max_tokens: int, in_between: bool) -> list[tuple[int, int]]:
    """Batches and lengths: the powers of two, or also the sizes just past them."""

    def sizes(most: int) -> list[int]:
        powers = [1 << bit for bit in range(most.bit_length())]
        found = {*powers, most, *(power + in_between for power in powers)}
        return sorted(size for size in found if size <= most)

    return [
        (batch, length)
        for batch in sizes(max_batch)
        for length in sizes(max(max_tokens // batch, 1))
    ]


class Server:
    """A patched Hugging Face model, and its sizes in `tileops.layers` on a paged cache."""

    def __init__(
        self, config: Any, dtype: torch.dtype, device: torch.device, page_sizes: Sequence[int]
    ) -> None:
        self._config, self._device = config, device
        with device:
            self._model = patch(AutoModelForCausalLM.from_config(config, dtype=dtype)).eval()
            # A latent model's cache is of another kind.
            self._block = None if hasattr(config, "kv_lora_rank") else _Block(config).to(dtype)
        self._page_sizes = page_sizes

    @torch.no_grad()
    def serve(self, steps: Iterable[tuple[int, int]], label: str) -> None:
        """Prefill each batch of prompts, equal and then unequal in length, and decode a token."""
        for batch, length in tqdm(steps, label, leave=False):
            tokens = torch.randint(self._config.vocab_size, (batch, length), device=self._device)
            for shortfall in (0, 1):
                self._serve_patched(tokens, shortfall, DynamicCache(config=self._config))
                static = StaticCache(self._config, max_cache_len=length + 2)
                self._serve_patched(tokens, shortfall, static)
                for page_size in self._page_sizes:
                    self._serve_paged(tokens, shortfall, page_size)

    def _serve_patched(self, tokens: torch.Tensor, padding: int, cache: Any) -> None:
        batch, length = tokens.shape
        mask = tokens.new_ones(batch, length + 1)
        mask[0, :padding] = 0
        for new, seen in ((tokens, mask[:, :-1]), (tokens[:, -1:], mask)):
            self._model(new, attention_mask=seen, past_key_values=cache, logits_to_keep=1)

    def _serve_paged(self, tokens: torch.Tensor, shortfall: int, page_size: int) -> None:
        if self._block is None:
            return
        (batch, length), attention = tokens.shape, self._block.attention
        x = self._model.get_input_embeddings()(tokens.flatten())
        cache = PagedKVCache(
            batch * (length // page_size + 1),
            page_size,
            attention.num_kv_heads,
            attention.head_dim,
            device=x.device,
            dtype=x.dtype,
        )
        sequences = [cache.allocate() for _ in range(batch)]
        prompts = dict.fromkeys(sequences, length) | {sequences[0]: max(length - shortfall, 1)}
        for counts in (prompts, dict.fromkeys(sequences, 1)):
            self._block(x[: sum(counts.values())], cache.append(counts))


class _Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.norm = RMSNorm(hidden, 1e-6)
        self.attention = GroupedQueryAttention(
            hidden,
            heads,
            getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None),
            bias=bool(getattr(config, "attention_bias", False)),
            softcap=getattr(config, "attn_logit_softcapping", None),
        )
        self.mlp = GatedMLP(hidden, config.intermediate_size)

    def forward(self, x: torch.Tensor, step: Any) -> Any:
        normed, _ = add_rms_norm(self.attention(self.norm(x), step), x, self.norm.weight)
        return self.mlp(normed)
