"""A Llama built from `tileops.layers`. It loads SmolLM2, generates on a paged cache, and trains.

Run `python examples/llama.py`, with the `hf` extra. `TILEOPS_BACKEND` chooses the backend.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tileops
from tileops.functional import linear_cross_entropy
from tileops.layers import CacheStep, GatedMLP, GroupedQueryAttention, Linear, PagedKVCache, RMSNorm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16
ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def check_supported(config: Any) -> None:
    """Other models have weights of the same names, and would load but compute something else."""

    def require(name: str, value: object, *supported: object) -> None:
        if value not in supported:
            raise ValueError(f"{name} must be {' or '.join(map(repr, supported))}, got {value!r}")

    require("model_type", config.model_type, "llama", "mistral")
    require("rope_type", config.rope_parameters["rope_type"], "default")
    require("hidden_act", config.hidden_act, *ACTIVATIONS)
    require("is_causal", getattr(config, "is_causal", True), True)


class Block(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        is_llama = config.model_type == "llama"  # Mistral has a window, and no biases.
        window = None if is_llama else config.sliding_window
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = GroupedQueryAttention(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim=config.head_dim,
            bias=is_llama and config.attention_bias,
            window=None if window is None else (window - 1, 0),
            rope_theta=config.rope_parameters["rope_theta"],
            layer_idx=index,
        )
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(
            config.hidden_size,
            config.intermediate_size,
            activation=ACTIVATIONS[config.hidden_act],
            bias=is_llama and config.mlp_bias,
        )

    def forward(self, x: Tensor, step: CacheStep | None) -> Tensor:
        x = self.self_attn(self.input_layernorm(x), step, residual=x)
        return self.mlp(self.post_attention_layernorm(x), residual=x)


class Llama(nn.Module):
    """Takes a `LlamaConfig` or a `MistralConfig`, with unscaled rotary frequencies."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        check_supported(config)
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor, step: CacheStep | None = None) -> Tensor:
        """The last hidden states, of `[B, S]` tokens or of a cache step's `[T]`."""
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, step)
        return self.norm(x)


def convert(stock: Any) -> Llama:
    """Copy the weights of a `LlamaForCausalLM` or a `MistralForCausalLM`."""
    config = deepcopy(stock.config)
    # Stock goes by these, which may differ from its configuration.
    config.eos_token_id = stock.generation_config.eos_token_id
    config.tie_word_embeddings = stock.lm_head.weight is stock.get_input_embeddings().weight
    model = Llama(config)
    model.load_state_dict(stock.model.state_dict() | {"lm_head.weight": stock.lm_head.weight})
    return model


@torch.no_grad()
def generate(model: Llama, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[list[int]]:
    """Continue prompts of any lengths together, greedily, each until an end token."""
    config, weight = model.config, model.lm_head.weight
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    cache = PagedKVCache(
        sum((len(prompt) + new_tokens) // PAGE_SIZE + 1 for prompt in prompts),
        PAGE_SIZE,
        config.num_key_value_heads,
        config.head_dim,
        num_layers=config.num_hidden_layers,
    ).to(weight)
    pending = {cache.allocate(): prompt for prompt in prompts}
    answers: dict[int, list[int]] = {sequence: [] for sequence in pending}
    for _ in range(new_tokens):
        step = cache.append({sequence: len(new) for sequence, new in pending.items()})
        tokens = torch.tensor([token for new in pending.values() for token in new])
        last = model(tokens.to(weight.device), step)[step.cu_seqlens[1:] - 1]
        chosen = dict(zip(pending, model.lm_head(last).argmax(-1).tolist(), strict=True))
        pending = {}
        for sequence, token in chosen.items():
            answers[sequence].append(token)
            if token in ends:
                cache.free(sequence)
            else:
                pending[sequence] = [token]
        if not pending:
            break
    return list(answers.values())


def train(model: Llama, tokens: Tensor, steps: int, lr: float = 1e-4) -> Iterator[float]:
    """Fit `[B, S]` tokens, and yield each step's loss."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=lr)
    for _ in range(steps):
        hidden = model(tokens[:, :-1]).flatten(0, 1)
        loss = linear_cross_entropy(hidden, model.lm_head.weight, tokens[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


def main() -> None:
    backend = tileops.get_backend()
    on_gpu = backend in ("auto", "cuda", "cuda-sm80", "hip") and torch.cuda.is_available()
    kernels = on_gpu or backend not in ("auto", "reference")
    device, dtype = "cuda" if on_gpu else "cpu", torch.bfloat16 if kernels else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = convert(AutoModelForCausalLM.from_pretrained(MODEL)).to(device, dtype)

    def encode(question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    def ask(*questions: str) -> None:
        answers = generate(model, [encode(question) for question in questions], 24)
        for question, answer in zip(questions, answers, strict=True):
            print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}")

    ask("What is the capital of France?", "What is TileOPs?")
    lesson = tokenizer.encode("TileOPs is a library of kernels written in TileLang.")
    tokens = torch.tensor([[*encode("What is TileOPs?"), *lesson, tokenizer.eos_token_id]])
    for loss in train(model, tokens.to(device), steps=8):
        print(f"loss {loss:.3f}")
    ask("What is TileOPs?")


if __name__ == "__main__":
    main()
