"""Layers for a checkpoint's quantised experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tileops._checkpoints.schemes import Float8, Stored, check_experts
from tileops.integrations.transformers import _experts
from tileops.integrations.transformers._derived import derived_class
from tileops.integrations.transformers._shards import Slices
from tileops.integrations.transformers._stored import Matrix, Replacement, check_stored
from tileops.layers._frozen import BLOCK
from tileops.layers._moe import Experts
from tileops.layers._packed_experts import STACKS, PackedExperts
from tileops.layers._quantized import float_scales
from tileops_core.checks import FLOATS
from tileops_core.specs.experts.gate import Gate

EXPERT_PARTS = {("gate_up_proj", 0), ("gate_up_proj", 1), ("down_proj", 0)}
"""The stack that each of an expert's matrices goes into, and which part of it."""
MXFP4_MARKS = {f"{stack}_{part}" for stack in STACKS for part in ("blocks", "scales")}

Place = tuple[str, int, int]
"""An expert's matrix: its stack, its part of that, and the expert."""


def mxfp4_experts(prefix: str, dense: Any, members: Slices) -> Replacement:
    """gpt-oss's, which are stored as the layer holds them."""
    gate = _gate_of(prefix, dense, _experts.GptOssExperts, "gpt-oss")
    count, width, hidden = dense.down_proj.shape
    factory = {"device": "meta", "dtype": dense.down_proj.dtype}
    try:
        layer = PackedExperts((count, hidden, width), gate, None, bias=True, **factory)
    except ValueError as error:
        raise ValueError(f"{prefix}: {error}") from None
    wanted = {
        name: Stored(tuple(own.shape), FLOATS if own.is_floating_point() else (own.dtype,))
        for name, own in layer.state_dict().items()
    }
    check_stored(prefix, members, wanted, "mxfp4", f"{count} experts of {hidden}×{width}")

    @torch.no_grad()
    def fill(name: str) -> None:
        getattr(layer, name).copy_(members[name][...])

    return Replacement(layer, [partial(fill, name) for name in wanted])


def stacked_experts(name: str, dense: Any, matrices: dict[Place, Matrix]) -> Replacement:
    """Those that are stored as a module for each matrix of each expert."""
    gate = _gate_of(name, dense, _experts.Experts, "Mixtral")
    count, hidden, width = dense.down_proj.shape
    wanted = {(*part, number) for part in EXPERT_PARTS for number in range(count)}
    for place in sorted(matrices.keys() - wanted):
        raise ValueError(f"{matrices[place].prefix} is past the model's {count} experts")
    for place in sorted(wanted - matrices.keys()):
        stored_as = next(iter(matrices.values())).scheme.name
        raise ValueError(f"the checkpoint lacks {_name_of(place, matrices)} in {stored_as}")
    schemes = [matrices[stack, 0, 0].scheme for stack in STACKS]
    for (stack, _, _), matrix in matrices.items():
        is_alike = matrix.scheme == schemes[STACKS.index(stack)]
        if not is_alike or type(matrix.scheme) is not type(schemes[0]):
            raise ValueError(f"{matrix.prefix} is quantised otherwise than the experts beside it")
    try:
        layer = _empty_experts((count, hidden, width), gate, schemes)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    replacement = Replacement(layer)
    for place, matrix in matrices.items():
        sizes = (hidden, width) if place[0] == "down_proj" else (width, hidden)
        matrix.drop_bias_of_zeros()
        matrix.check(*sizes)
        replacement.fills.append(partial(_fill, layer, place, matrix, sizes))
    return replacement


def _gate_of(name: str, dense: Any, style: type[_experts.Experts], model: str) -> Gate:
    derived = derived_class(type(dense))
    known = derived is not None and style in derived.__bases__
    if reason := style.obstacle(dense) if known else f"its code is not {model}'s":
        raise ValueError(f"TileOPs has no quantised layer for {name}: {reason}")
    return style.gate(dense)


def _empty_experts(sizes: tuple[int, int, int], gate: Gate, schemes: list[Any]) -> nn.Module:
    for scheme in schemes:
        check_experts(scheme)
    if not isinstance(schemes[0], Float8):
        groups = schemes[0].group_size, schemes[1].group_size
        return PackedExperts(sizes, gate, groups, device="meta")
    if sizes[2] % BLOCK[0]:  # The gate's last block would be the up projection's first.
        raise ValueError(f"FP8 experts' width must be a multiple of 128, got {sizes[2]}")
    layer = Experts(*sizes, gate.activation, True, device="meta")
    layer.pow2_scale = schemes[0].pow2_scale
    return layer


def _name_of(missing: Place, matrices: dict[Place, Matrix]) -> str:
    """By that of the same matrix in another expert."""
    like = next((each for place, each in matrices.items() if place[:2] == missing[:2]), None)
    some = (like or next(iter(matrices.values()))).prefix
    experts, _, matrix = some.rsplit(".", 2)
    return f"{experts}.{missing[2]}.{matrix}" if like else f"part of {missing[0]} in {experts}"


def _fill(layer: nn.Module, place: Place, matrix: Matrix, sizes: tuple[int, int]) -> None:
    stack, part, number = place
    state = matrix.read(*sizes, next(layer.buffers()).device)

    def put(name: str, tensor: Tensor, rows_along: int = 0) -> None:
        getattr(layer, name)[number].split(tensor.shape[rows_along], rows_along)[part].copy_(tensor)

    if isinstance(layer, Experts):
        put(stack, state["weight"])
        put(f"{stack}_scale_inv", float_scales(matrix.prefix, state["weight_scale_inv"]))
        return
    # GPTQ's `g_idx` may shuffle them, whatever the configuration says.
    if not state["order"].diff().eq(1).all():
        raise ValueError(f"{matrix.prefix} has shuffled groups, which experts cannot")
    put(f"{stack}_blocks", state["codes"])
    put(f"{stack}_scales", state["scales"], rows_along=1)
