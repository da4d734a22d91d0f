"""The widths of real models' products, from their published configurations."""

import random
from typing import NamedTuple

Widths = tuple[int, int]
"""A weight's N and K."""


def _layer(
    hidden: int, inner: int, heads: int, key_heads: int, dim: int, shards: int = 1
) -> dict[str, Widths]:
    """With so many `shards`, one card's part under tensor parallelism."""
    return {
        "qkv": ((heads + 2 * key_heads) * dim // shards, hidden),
        "out": (hidden, heads * dim // shards),
        "gate": (inner // shards, hidden),
        "gate_up": (2 * inner // shards, hidden),
        "down": (hidden, inner // shards),
    }


MODELS: dict[str, dict[str, Widths]] = {
    "Llama-3.2-1B": _layer(2048, 8192, 32, 8, 64),
    "Llama-3.2-3B": _layer(3072, 8192, 24, 8, 128),
    "Llama-3-8B": _layer(4096, 14336, 32, 8, 128),
    "Llama-2-13B": _layer(5120, 13824, 40, 40, 128),
    "Llama-3-70B": _layer(8192, 28672, 64, 8, 128),
    "Llama-3-70B on 8 cards": _layer(8192, 28672, 64, 8, 128, shards=8),
    "Qwen2.5-0.5B": _layer(896, 4864, 14, 2, 64),
    "Qwen2.5-1.5B": _layer(1536, 8960, 12, 2, 128),
    "Qwen2.5-7B": _layer(3584, 18944, 28, 4, 128),
    "Qwen3-4B": _layer(2560, 9728, 32, 8, 128),
    "Gemma-2-2B": _layer(2304, 9216, 8, 4, 256),
    "Phi-3-mini": _layer(3072, 8192, 32, 32, 96),
    "DeepSeek-V3": {
        "latents": (2112, 7168),
        "queries": (24576, 1536),
        "out": (7168, 16384),
        "down": (7168, 2048),
    },
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def grid(rows: tuple[int, ...], *projections: tuple[str, str]) -> list[Shape]:
    """Each projection is a model's name, and its own."""
    return [Shape(m, *MODELS[model][name]) for model, name in projections for m in rows]


def random_shapes(count: int, seed: int = 0) -> list[Shape]:
    """Distinct ones, with as many rows in each power of two up to 8,192."""
    generator = random.Random(seed)
    widths = sorted({pair for model in MODELS.values() for pair in model.values()})
    found: dict[Shape, None] = {}
    while len(found) < count:
        rows = round(8192 ** ((len(found) + generator.random()) / count))
        found[Shape(rows, *generator.choice(widths))] = None
    return [*found]
