"""Where a call's tensors must be, given its rule and where they are. Every rank finds the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tileops_core.spec import HEAD, Label, Labels, Output

Placements = tuple[Placement, ...]
Axes = dict[Label, int]
"""For each label that a tensor has, its dimension."""


class PlacedInput(NamedTuple):
    placements: Placements
    grad_placements: Placements
    added_along: tuple[int, ...]
    """The mesh dimensions that split a sum to which this input is added."""


class PlacedOutput(NamedTuple):
    placements: Placements
    shape: torch.Size
    stride: tuple[int, ...]


Layout = tuple[Mapping[str, PlacedInput], Sequence[PlacedOutput]]


def lay_out(
    labels: Labels,
    ranks: Sequence[int],
    inputs: Mapping[str, DTensor],
    outputs: Mapping[str, Output],
) -> Layout:
    shapes = {name: x.shape for name, x in inputs.items()}
    shapes |= {name: torch.Size(output.shape) for name, output in outputs.items()}
    axes = _axes(labels, shapes)
    split = _split(ranks, inputs, axes)
    kept = {None, *(label for name in outputs for label in axes[name])}

    def along(name: str, label: Label | None, lacking: Placement) -> Placement:
        if label is None:
            return Replicate()
        return Shard(axes[name][label]) if label in axes[name] else lacking

    def place_input(name: str) -> PlacedInput:
        # An input that is not split meets a part of the output, and so gets a part of its
        # gradient. Beside a split sum, each rank has a term of the whole output.
        return PlacedInput(
            tuple(along(name, label, Replicate()) for label in split),
            tuple(
                along(name, label, Partial() if label in kept else Replicate()) for label in split
            ),
            tuple(i for i, label in enumerate(split) if label not in {*kept, *axes[name]}),
        )

    def place_output(name: str) -> PlacedOutput:
        placements = tuple(along(name, label, Partial()) for label in split)
        stride = torch.empty(shapes[name], device="meta").stride()
        return PlacedOutput(placements, shapes[name], stride)

    return {name: place_input(name) for name in inputs}, [*map(place_output, outputs)]


def _axes(labels: Labels, shapes: Mapping[str, torch.Size]) -> dict[str, Axes]:
    """Leaves out the dimensions that broadcast."""
    labelled = [
        (name, label, len(shape) - 1 - back)
        for name, shape in shapes.items()
        for back, label in enumerate(labels.get(name, ())[::-1][: len(shape)])
        if label is not None
    ]
    long = {label for name, label, dim in labelled if shapes[name][dim] != 1}
    axes: dict[str, Axes] = {name: {} for name in shapes}
    for name, label, dim in labelled:
        if label not in long or shapes[name][dim] != 1:
            axes[name][label] = dim
    return axes


def _split(
    ranks: Sequence[int], inputs: Mapping[str, DTensor], axes: Mapping[str, Axes]
) -> list[Label | None]:
    """For each mesh dimension, the label that leaves the most elements where they are, if any."""
    heads = [x.shape[axes[name][HEAD]] for name, x in inputs.items() if HEAD in axes[name]]
    split: list[Label | None] = []
    for index, parts in enumerate(ranks):
        unmoved: dict[Label, int] = {}
        for name, x in inputs.items():
            for label, dim in axes[name].items():
                if x.placements[index] == Shard(dim):
                    unmoved[label] = unmoved.get(label, 0) + x.numel()
        if any(count % parts for count in heads):
            unmoved.pop(HEAD, None)
        split.append(max(unmoved, key=unmoved.__getitem__, default=None))
        if split[-1] == HEAD:
            heads = [count // parts for count in heads]
    return split
