"""Choose the tiles of Hopper's attention backward, and share its work among the SMs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tileops.backend import Config, Steps
from tileops_cuda.attention.forward import program
from tileops_cuda.hopper import CONSUMERS, HopperKernel
from tileops_portable.attention.problem import AttentionBackwardKernel
from tileops_portable.attention.variant import STAT_ROWS
from tileops_portable.authoring import ceil_div, round_up

BLOCK_M = STAT_ROWS
_MARKS = 32  # A whole line of the cache, which keeps the tiles aligned.
# What one section's queries, gradients and sums may take of L2.
_SECTION_BYTES, _MOST_SECTION_HEADS = 32 << 20, 16
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# So many waves of tiles balance well enough unshared, which bounds the sums of `dk` and `dv`.
_ENOUGH_WAVES = 4
# In steps: for a block to load its keys and store its results, or add them to the sums; to launch
# the kernels that clear and read the sums; and for those to pass over one tile.
_STORE_COST, _ADD_COST, _LAUNCH_COST, _TILE_COST = 3, 6, 8, 1 / 32


class Tiling(NamedTuple):
    keys: int
    width: int
    v_width: int
    in_turns: bool = False
    """Whether the consumers take turns to compute weights, and so run half a step apart."""
    ordered: bool = False
    """Whether blocks add to `dq` in the order of their keys."""
    dq_apart: bool = False
    """Whether a further warpgroup finds `dq`, as in `programs/narrow_backward.py`."""

    @property
    def sums(self) -> int:
        """The length of a tile of `dq`'s sums, with any marks of `programs/ordered_sums.py`."""
        return BLOCK_M * self.width + self.ordered * _MARKS

    @property
    def by_keys(self) -> bool:
        return self.keys == 64 * CONSUMERS

    @property
    def late_dq(self) -> bool:
        return self.by_keys and self.width <= 128

    @property
    def dq_groups(self) -> int:
        """The warpgroups that split `dq`'s channels."""
        return 1 if self.dq_apart else CONSUMERS

    @property
    def stages(self) -> int:
        """Consumers that run apart hold a tile of queries for longer."""
        return 4 if self.dq_apart else 3 if self.in_turns else 2


class _Load(NamedTuple):
    """An estimate of a call's tiles of keys, and of their steps."""

    tiles: int
    longest: int
    total: float

    def duration(self, parts: int, processors: int) -> float:
        """In steps, if so many blocks share each tile."""
        ends = _STORE_COST if parts == 1 else _ADD_COST
        blocks, longest = self.tiles * parts, ceil_div(self.longest, parts) + ends
        # The last blocks to start leave some processors idle. Equal ones run in whole waves.
        steps = max((self.total + blocks * ends) / processors + longest / 12, longest)
        if self.total > 0.8 * self.tiles * self.longest:
            steps = ceil_div(blocks, processors) * longest
        return steps if parts == 1 else steps + _LAUNCH_COST + self.tiles * _TILE_COST


def _parts(load: _Load, processors: int) -> Sequence[int]:
    """How many blocks may share a tile of keys: the best estimate, and its neighbours."""
    if load.tiles >= _ENOUGH_WAVES * processors:
        return [1]
    best = min(_PARTS, key=lambda parts: load.duration(parts, processors))
    return list(dict.fromkeys((best, 2 * best, max(best // 2, 1), 1)))


class HopperAttentionBackward(HopperKernel, AttentionBackwardKernel):
    name = "hopper_attention_backward"
    arguments = tuple(name for name in AttentionBackwardKernel.arguments if name != "bias")

    def decline(self) -> str | None:
        if reason := self.narrow_only():
            return reason
        if self.repeatable and not self._tiling().by_keys:
            return "with such wide heads, it adds up `dq` in an order that varies"
        return super().decline()

    def _tiling(self) -> Tiling:
        width, v_width = round_up(self.dim, 64), round_up(self.v_dim, 64)
        if max(width, v_width) <= 128:
            roomy = width + v_width <= 128 and not (self.variant.softcap or self.repeatable)
            return Tiling(128, width, v_width, dq_apart=roomy)
        # A softcap's slopes would not fit in the registers as well.
        if width == 192 and v_width <= 128 and not self.variant.softcap:
            return Tiling(128, 192, 128)
        return Tiling(64, round_up(width, 128), round_up(v_width, 128))

    def _load(self, tile: int) -> _Load:
        sequences = [(self.sequences, self.queries, self.keys)]
        if self.variant.varlen:
            # One sequence is as long as the hints say, and the others share the remaining rows.
            queries = min(self.options["max_seqlen_q"], self.queries)
            keys = min(self.options["max_seqlen_k"], self.keys)
            others = max(self.sequences - 1, 1)
            rest = (others, (self.queries - queries) // others, (self.keys - keys) // others)
            sequences = [(1, queries, keys), rest]
        tiles, longest, total = 0, 0, 0.0
        for count, queries, keys in sequences:
            seen = min(queries, self.behind + self.ahead + tile)
            steps = self.heads // self.kv_heads * ceil_div(seen, BLOCK_M)
            here = count * self.kv_heads * ceil_div(keys, tile)
            hidden_corner = max(min(seen, keys) - self.ahead, 0) ** 2 / 2
            total += here * steps * (1 - hidden_corner / max(seen * keys, 1))
            tiles, longest = tiles + here, max(longest, steps)
        return _Load(tiles, longest, total)

    def configs(self) -> Sequence[Config]:
        tiling = self._tiling()
        if self.repeatable:
            # A block waits for the keys before its own, which a larger section starts earlier.
            head_bytes = self.queries * self.group * (6 * tiling.width + 2 * tiling.v_width)
            section = min(max(_SECTION_BYTES // max(head_bytes, 1), 2), _MOST_SECTION_HEADS)
            return [{"parts": 1, "in_turns": tiling.late_dq, "section_heads": section}]
        return [
            {"parts": parts, "in_turns": in_turns, "section_heads": section_heads}
            for parts in _parts(self._load(tiling.keys), self.target.processors)
            for in_turns in ((True, False) if tiling.late_dq and not tiling.dq_apart else (False,))
            for section_heads in (2, 1)
        ]

    def steps(self, config: Config, step: Steps) -> None:
        tiling = self._tiling()._replace(in_turns=config["in_turns"], ordered=self.repeatable)
        parts, slots = config["parts"], self.slots(self.keys, tiling.keys)
        key_tiles = (self.kv_heads, slots) if parts > 1 else (1, 1)
        key_sums = (*key_tiles, tiling.keys, tiling.width + tiling.v_width)
        accumulator = (self.heads, self.slots(self.queries, BLOCK_M), tiling.sums)
        head_parts = math.gcd(parts, self.heads // self.kv_heads)
        # The last section is one wave of blocks: more would push each other's queries out of L2.
        wave = ceil_div(self.target.processors, slots // self.batches)
        static = {"variant": self.variant, "has_grad_lse": "grad_lse" in self.inputs}
        step.launch(
            program("backward:hopper_attention_backward", **static, tiling=tiling),
            **self.operands(step),
            accumulator=step.scratch("accumulator", accumulator, torch.float32),
            key_sums=step.scratch("key_sums", key_sums, torch.float32),
            counter=step.scratch("counter", (1,), torch.int32) if tiling.dq_apart else None,
            processors=self.target.processors,
            head_parts=head_parts,
            query_parts=parts // head_parts,
            section_heads=config["section_heads"],
            last_heads=min(wave, self.batches * self.kv_heads * parts),
        )
