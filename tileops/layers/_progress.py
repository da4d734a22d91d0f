"""The host's record of which layers have stored a step's tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tileops.layers._allocator import Holding


class _Visitors:
    """An attribute for each module that has run, which holds its `layer_idx`.

    `torch.compile` sets an attribute without guarding on the others, as it would for a dict.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # Copies of those modules have other handles.


class Progress:
    """It outlives its step, for as long as some layer may lack the step's tokens."""

    def __init__(self, layers: int, done: bool = False) -> None:
        self.done = [done] * layers
        self.failed_in: int | None = None
        self.trusted = False
        """Its tokens are stored out of the host's sight: by a CUDA graph, or through `slots`."""
        self.relied_on = False
        """The caller has seen a length that counts its tokens, so they cannot be taken back."""
        self.visitors = _Visitors()

    @property
    def failed(self) -> bool:
        return self.failed_in is not None and not self.done[self.failed_in]

    @property
    def untouched(self) -> bool:
        return not (self.trusted or self.relied_on or any(self.done))

    def stored(self, layer: int) -> bool:
        return self.done[layer] or (self.trusted and not self.failed)

    def unstored_layers(self) -> list[int]:
        if self.trusted and not self.failed:
            return []
        return [layer for layer, done in enumerate(self.done) if not done]

    def finish(self, layer: int, module: int | None) -> None:
        self.done[layer] = True
        if module is not None:
            setattr(self.visitors, f"module_{module}", layer)

    def fail(self, layer: int) -> None:
        if not self.done[layer]:
            self.failed_in, self.relied_on = layer, False

    def check_unshared(self, layer: int, module: int) -> None:
        """A module may run a step again, but no second module may store in the same layer."""
        if self.done[layer]:
            _check_distinct([*(vars(self.visitors) | {f"module_{module}": layer}).values()])

    def check_visitors(self) -> None:
        """For compiled layers, which only record their visits."""
        _check_distinct([*vars(self.visitors).values()])


def _check_distinct(layers: list[int]) -> None:
    if len(set(layers)) < len(layers):
        raise ValueError(
            f"two attention layers both store in layer {max(layers, key=layers.count)} of the "
            "cache; give each its own layer_idx, and the cache as many num_layers"
        )


class Appended(NamedTuple):
    """One step's tokens in one sequence."""

    start: int
    count: int  # type: ignore[assignment]
    progress: Progress


@dataclass
class CachedSequence(Holding):
    unsettled: list[Appended] = field(default_factory=list)
    """Its last steps, in order. Every layer has stored the tokens before them."""

    def next_start(self) -> int:
        """Where the next step's tokens go: after the others, or in place of a failed step's."""
        if self.unsettled:
            start, _, progress = self.unsettled[-1]
            if progress.failed and not (progress.trusted or progress.relied_on):
                return start
        return self.length

    def first_unstored(self, layer: int) -> int:
        starts = (each.start for each in self.unsettled if not each.progress.stored(layer))
        return next(starts, self.length)

    def freeze(self, stored: list[int]) -> None:
        """Each layer has so many tokens, and no step will bring it the rest or take any back."""
        self.unsettled = []
        for start in sorted(set(stored) - {self.length}):
            progress = Progress(len(stored))
            progress.done, progress.relied_on = [count > start for count in stored], True
            self.unsettled.append(Appended(start, self.length - start, progress))
