"""The work that `demo --random` gives a model. Tokens are fixed, so two models cannot diverge."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StaticCache

from tileops._demo.random_model import float32_model, require_training_memory

_CHECKED_POSITIONS = 128
_TRAINING_LAYERS = 4


class Setting(NamedTuple):
    sizes: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    prompt: Tensor
    continuation: Tensor


class Phase:
    """One model's part in a comparison. Results are tensors, each judged as a whole."""

    def __init__(self, model: Any, setting: Setting) -> None:
        self.model, self.setting = model, setting

    @staticmethod
    def adapt(setting: Setting) -> Setting:
        return setting

    @staticmethod
    def tokens(setting: Setting) -> int:
        return setting.prompt.numel()

    @staticmethod
    def expected(setting: Setting) -> Iterable[Tensor]:
        """The results in float32."""
        raise NotImplementedError

    def rewind(self) -> None:
        """Comes before each run, and is not timed."""

    def run(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def results(self) -> Iterable[Tensor]:
        self.rewind()
        return self.run()


class Prefill(Phase):
    @staticmethod
    def expected(setting: Setting) -> Iterable[Tensor]:
        return Prefill(float32_model(setting.sizes, setting.weights), setting).results()

    def run(self, keep: int | Tensor = 1) -> Iterable[Tensor]:
        return self.model(self.setting.prompt, use_cache=True, logits_to_keep=keep).logits[0]

    def results(self) -> Iterable[Tensor]:
        prompt = self.setting.prompt
        length = prompt.shape[1]
        step = -(-length // _CHECKED_POSITIONS)
        return self.run(torch.arange((length - 1) % step, length, step, device=prompt.device))


class Decode(Phase):
    @staticmethod
    def tokens(setting: Setting) -> int:
        return setting.continuation.numel()

    @staticmethod
    def expected(setting: Setting) -> Iterable[Tensor]:
        exact = float32_model(setting.sizes, setting.weights)
        tokens = torch.cat([setting.prompt, setting.continuation], 1)
        return exact(tokens, use_cache=False, logits_to_keep=Decode.tokens(setting)).logits[0]

    def rewind(self) -> None:
        self.cache = self.prefilled_cache()

    def run(self) -> Iterable[Tensor]:
        return [self.step(token) for token in self.setting.continuation.split(1, dim=1)]

    def step(self, token: Tensor) -> Tensor:
        return self.model(token, past_key_values=self.cache, use_cache=True).logits[0, 0]

    def prefilled_cache(self) -> Any:
        return self.model(self.setting.prompt, use_cache=True, logits_to_keep=1).past_key_values


class GraphDecode(Decode):
    """A static cache counts its tokens on the device, so each replay moves on by itself."""

    def __init__(self, model: Any, setting: Setting) -> None:
        super().__init__(model, setting)
        capacity = setting.prompt.shape[1] + setting.continuation.shape[1]
        self.cache = StaticCache(config=model.config, max_cache_len=capacity)
        self.prefilled = self.prefilled_cache()
        self.token = setting.continuation[:, :1].clone()
        self.rewind()  # Allocates the cache, which must not happen in the graph.
        self.replay = captured(partial(Decode.step, self, self.token), self.token.device)

    def rewind(self) -> None:
        self.cache.reset()
        for index, layer in enumerate(self.prefilled.layers):
            self.cache.update(layer.keys, layer.values, index)

    def step(self, token: Tensor) -> Tensor:
        self.token.copy_(token)
        return self.replay().clone()


class Training(Phase):
    """Forward and backward. An optimiser would add the same time to both models."""

    @staticmethod
    def adapt(setting: Setting) -> Setting:
        layers = min(setting.sizes["num_hidden_layers"], _TRAINING_LAYERS)
        sizes = {**setting.sizes, "num_hidden_layers": layers}
        # With a continuation, even a prompt of one token has something to predict.
        tokens = torch.cat([setting.prompt, setting.continuation], 1)
        prompt = tokens[:, : max(setting.prompt.shape[1], 2)]
        require_training_memory(sizes, prompt.shape[1], prompt.device)
        return setting._replace(sizes=sizes, prompt=prompt)

    @staticmethod
    def expected(setting: Setting) -> Iterable[Tensor]:
        return Training(float32_model(setting.sizes, setting.weights), setting).results()

    def __init__(self, model: Any, setting: Setting) -> None:
        super().__init__(model.train().requires_grad_(), setting)
        self.parameters = list(model.parameters())

    def run(self) -> Iterable[Tensor]:
        tokens = self.setting.prompt
        with torch.enable_grad():
            loss = self.model(tokens, labels=tokens, use_cache=False).loss
            return torch.autograd.grad(loss, self.parameters)


# The graph is last, as a failed capture can leave the device unusable.
PHASES: dict[str, type[Phase]] = {
    "prefill": Prefill,
    "decode": Decode,
    "training": Training,
    "graph_decode": GraphDecode,
}


def captured(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """`step` as a CUDA graph, where the device has them."""
    if device.type != "cuda":
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # Compiles, and makes the libraries' workspaces for this stream.
    with torch.cuda.graph(graph, stream=stream):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
