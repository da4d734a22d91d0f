"""The whole jobs that `demo --random --job` times, each as its users would write it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops._demo.paged_decoder import PagedDecoder
from tileops._demo.phases import captured
from tileops.integrations.transformers import patch

OURS, STOCK, COMPILED, LIGER = "tileops", "stock", "torch.compile", "Liger"
_LORA_RANK = 16

Run = Callable[[], Tensor | None]
"""Does the work once. It may give a loss, for the contenders to agree on."""


class Job(NamedTuple):
    name: str
    tokens: int
    contenders: tuple[str, ...]
    prepare: Callable[[Any, str, Tensor], Run]
    """From a stock model, a contender's name and the input tokens."""
    shape: tuple[int, int]
    """Of those tokens."""


class Lengths(NamedTuple):
    sequence: int
    prompt: int
    new: int
    prefills: tuple[int, ...]


def jobs_of(kind: str, lengths: Lengths) -> list[Job]:
    trainers = (OURS, STOCK, COMPILED, *[LIGER] * bool(find_spec("liger_kernel")))
    sequence, prompt, new, prefills = lengths
    if kind in ("train", "lora"):
        prepare, batches = (_training, (8, 2)) if kind == "train" else (_lora, (4, 2))
        shapes = [(batch, sequence) for batch in batches]
        return [Job(f"{kind} {b}x{s}", b * s, trainers, prepare, (b, s)) for b, s in shapes]
    if kind == "graph_prefill":
        return [Job(f"{kind} {n}", n, (OURS, STOCK), _prefill, (1, n)) for n in prefills]
    if kind == "layers_decode":
        return [Job(kind, 1, (OURS,), _layers_decode, (1, prompt + prompt // 32 * 3))]
    cache = {"generate": None, "static_generate": "static"}[kind]
    return [Job(kind, new, (OURS, STOCK), _generation(new, cache), (1, prompt))]


@contextmanager
def own_code_restored(model: Any) -> Iterator[None]:
    """Liger replaces functions in the model's file, which the next contender must not get."""
    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    try:
        yield
    finally:
        names.update(before)
        torch.compiler.reset()


def _training(model: Any, contender: str, tokens: Tensor) -> Run:
    return _step(model.requires_grad_(), model, contender, tokens)


def _lora(model: Any, contender: str, tokens: Tensor) -> Run:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    targets = sorted({name.rpartition(".")[2] for name in linear if name.endswith("_proj")})
    config = LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules=targets)
    return _step(get_peft_model(model, config), model, contender, tokens)


def _step(model: Any, inner: Any, contender: str, tokens: Tensor) -> Run:
    """Forward and backward. An optimiser would add the same time to every contender."""
    call = model.train()
    if contender == OURS:
        patch(model, fused_loss=True)
    elif contender == COMPILED:
        call = torch.compile(model, dynamic=False)
    elif contender == LIGER:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(inner)

    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def run() -> Tensor:
        for weight in trained:  # As an optimiser's `zero_grad`.
            weight.grad = None
        with torch.enable_grad():
            loss = call(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        return loss.detach()

    return run


def _generation(new: int, cache: str | None) -> Callable[[Any, str, Tensor], Run]:
    """With a static cache, transformers compiles the model itself."""

    def prepare(model: Any, contender: str, tokens: Tensor) -> Run:
        model = patch(model) if contender == OURS else model
        model.generation_config.update(eos_token_id=None, max_new_tokens=new)

        def run() -> None:
            mask = torch.ones_like(tokens)
            model.generate(tokens, attention_mask=mask, cache_implementation=cache)

        return run

    return prepare


def _prefill(model: Any, contender: str, tokens: Tensor) -> Run:
    model = patch(model) if contender == OURS else model
    return _replayed(lambda: model(tokens, use_cache=True, logits_to_keep=1).logits, tokens)


def _layers_decode(model: Any, contender: str, tokens: Tensor) -> Run:
    decoder = PagedDecoder(model, tokens.shape[1] + 1)
    sequence = decoder.cache.allocate()
    decoder(tokens[0], decoder.cache.append({sequence: tokens.shape[1]}))
    step = decoder.cache.append({sequence: 1})
    return _replayed(lambda: decoder(tokens[0, :1], step), tokens)


def _replayed(work: Callable[[], Tensor], tokens: Tensor) -> Run:
    replay = captured(work, tokens.device)

    def run(work: object = work) -> None:  # The graph needs the tensors that `work` holds.
        replay()

    return run
