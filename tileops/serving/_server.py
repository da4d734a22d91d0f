"""Make the calls that a server of a model would, on random weights and as few layers as will do."""

import json
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from tileops import use_backend
from tileops.integrations.transformers import _twin, patch
from tileops.layers._step import MAX_DECODED
from tileops.serving._model_config import check_architecture, check_file, check_numbers
from tileops.serving._models import PAGE_SIZE, RANDOM_MODELS
from tileops.serving._paged_block import PagedBlock
from tileops.serving._quantisation import Quantisation
from tileops_core.compiling.listing import rehearsal
from tileops_core.errors import CommandError
from tileops_core.plugin import Call
from tileops_core.registry import device_of

_LONG_PAST = 1 << 17
# So many rows give even a narrow model's products their largest tiles.
_LONG_PROMPT = 4096


def read_config(model: str) -> Any:
    path = Path(model).expanduser()
    path = path / "config.json" if path.is_dir() else path
    try:
        if path.is_file() or path.suffix == ".json":
            check_file(stored := json.loads(path.read_bytes()))
            config = AutoConfig.for_model(**stored)
        elif model.lower() in RANDOM_MODELS:
            config = AutoConfig.for_model(**RANDOM_MODELS[model.lower()])
        else:
            config = AutoConfig.from_pretrained(model)
        text = config.get_text_config()
        check_numbers(text.to_dict())
        if fields := getattr(config, "quantization_config", None):
            text.quantization_config = fields
        return _with_fewest_layers(text)
    except Exception as error:  # A configuration's own checks raise errors of many types.
        raise CommandError(f"cannot use the configuration {model!r}: {error}") from error


def _with_fewest_layers(config: Any) -> Any:
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(deepcopy(config)).get_decoder()
    check_architecture(config, decoder)
    return _twin.with_fewest_layers(config, decoder.layers)


def dtype_of(config: Any, named: str | None) -> torch.dtype:
    name = named or str(config.dtype).removeprefix("torch.")
    return torch.float16 if name == "float16" else torch.bfloat16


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


def _require_room(config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Fail at once, and not after filling the first weights of a model that cannot fit."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(deepcopy(config), dtype=dtype)
    needed = sum(weight.nbytes for weight in model.parameters())
    torch.empty(needed, dtype=torch.uint8, device=device)
    device_of(device).empty_cache()  # Or one weight in that block would keep all of it.


class Server:
    """A patched Hugging Face model, and its sizes in `tileops.layers` on a paged cache."""

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        device: torch.device,
        page_sizes: Sequence[int] | None,
        rehearsing: bool = False,
    ) -> None:
        self._config, self._device, self._page_sizes = config, device, page_sizes or [PAGE_SIZE]
        fields = getattr(config, "quantization_config", None)
        try:
            quantisation = Quantisation(fields) if fields else None
            with device, use_backend("reference"):  # Making weights is no part of serving.
                if not rehearsing:
                    _require_room(config, dtype, device)
                make = _twin.twin_of if rehearsing else AutoModelForCausalLM.from_config
                self._model = patch(make(config, dtype=dtype)).eval()
                self._block = PagedBlock(self._model)
                self._blocks = [self._block]
                if quantisation:  # Checkpoints leave some layers dense, but not their experts.
                    experts = self._block.mlps[1:]
                    dense = deepcopy(self._block, {id(each): each for each in experts})
                    dense.mlps = dense.mlps[:1]
                    self._blocks.append(dense)
                    quantisation.apply(self._block)
                    quantisation.apply(self._model)
        except (TypeError, ValueError) as error:
            raise CommandError(f"cannot serve this model: {error}") from error

    @torch.no_grad()
    def serve(self, steps: Iterable[tuple[int, int]], label: str) -> None:
        """Prefill each batch of prompts, equal and then unequal in length, and decode a token."""
        for batch, length in tqdm(steps, label, leave=False):
            tokens = torch.randint(self._config.vocab_size, (batch, length), device=self._device)
            for shortfall in (0, 1):
                static = StaticCache(self._config, max_cache_len=length + 2)
                for cache in (DynamicCache(config=self._config), static):
                    _twin.generate(self._model, tokens, shortfall, cache)
                self._serve_paged(tokens, shortfall)

    @torch.no_grad()
    def list_calls(self, steps: Sequence[tuple[int, int]]) -> list[Call]:
        """Those of the steps, and enough others to reach every program. None runs."""
        with rehearsal() as calls:
            long = [(1, _LONG_PROMPT)] * all(length < _LONG_PROMPT for _, length in steps)
            self.serve([*steps, *long], "listing calls")
            if self._block.is_latent:  # Its layers take a long past in pieces.
                tokens = torch.zeros(1, MAX_DECODED + 1, dtype=torch.long, device=self._device)
                self._serve_paged(tokens, 0, _LONG_PAST)
        return calls

    def _serve_paged(self, tokens: torch.Tensor, shortfall: int, past: int = 0) -> None:
        batch, length = tokens.shape
        x = self._model.get_input_embeddings()(tokens.flatten())
        ways = product(self._blocks, self._block.cache_makers, self._page_sizes)
        for block, make_cache, page_size in ways:
            pages = batch * ((past + length) // page_size + 1)
            cache = make_cache(pages, page_size, device=x.device, dtype=x.dtype)
            sequences = [cache.allocate() for _ in range(batch)]
            if past:
                # Whoever takes the slots answers for the past, and no call here has a result.
                _ = cache.append(dict.fromkeys(sequences, past)).slots
            prompts = dict.fromkeys(sequences, length) | {sequences[0]: max(length - shortfall, 1)}
            for counts in (prompts, dict.fromkeys(sequences, 1)):
                block(x[: sum(counts.values())], cache.append(counts))
