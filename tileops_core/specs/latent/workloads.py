"""The MLA and DSA calls that the benchmark times. PyTorch has a fused peer only for top-k."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Inputs, Workload
from tileops_core.specs.latent.inputs import causal_indexer, decode, indexer, sparse, uneven
from tileops_core.specs.latent.packing import WIDTH, packed
from tileops_core.specs.latent.topk_cases import crowded, scores


def mla_decode_workloads() -> Iterator[Workload]:
    equal = [4096] * 128
    # The mean is 4096 too.
    ragged = [64 + 37 * sequence % 128 * 8064 // 127 for sequence in range(128)]
    yield Workload("128x4096 H128", decode(1, equal, 128), floor=550, floor_unit="TFLOP/s")
    yield Workload("128x4096 H16", decode(1, equal, 16), floor=0.92, floor_unit="copy")
    yield Workload("128x4096 H128 Sq2", decode(2, equal, 128))
    yield Workload("128x4096 H64", decode(1, equal, 64))
    for heads in (128, 16):
        yield Workload(f"ragged 128x64..8128 H{heads}", decode(1, ragged, heads))
    yield Workload("ragged 32x0..32768 H128", decode(1, uneven(32, 32768), 128))
    yield Workload("1x131072 H128", decode(1, [131072], 128))
    yield Workload("host", decode(1, [64], page=None), {"PyTorch": _attend}, host=True)


def sparse_mla_workloads() -> Iterator[Workload]:
    prefill = sparse(2048, 8192, 2048, 128, holes=False)
    yield Workload("2048x8192 k2048 H128", prefill, floor=500, floor_unit="TFLOP/s")
    yield Workload("2048x8192 k2048 H16", sparse(2048, 8192, 2048, 16, holes=False))
    yield Workload("backward 2048x8192 k2048 H128", prefill, backward=True)
    yield Workload("decode 128x2 k2048 H128", _sparse_decode)

    def fp8_decode(make: Inputs) -> dict[str, Any]:
        given = _sparse_decode(make)
        return given | {"kv": packed(given["kv"])}

    yield Workload("FP8 decode 128x2 k2048 H128", fp8_decode)
    yield Workload(
        "host", sparse(2, 99, 64, holes=False), {"PyTorch": _gather_and_attend}, host=True
    )


def _sparse_decode(make: Inputs) -> dict[str, Any]:
    """Two tokens of each of 128 sequences, which have 8192 rows each."""
    given = sparse(256, 8192, 2048, 128, holes=False)(make)
    first_rows = torch.arange(256, dtype=torch.int32, device=make.device) // 2 * 8192
    indices = given["indices"].sort().values + first_rows[:, None]
    return given | {"kv": make.randn(128 * 8192, WIDTH), "indices": indices}


def index_scores_workloads() -> Iterator[Workload]:
    tokens, keys, peers = 2048, 16384, {"PyTorch": _torch_index_scores}
    bounds = ([0] * tokens, [keys] * tokens, keys)
    full = indexer(*bounds, fp8=True)
    yield Workload("FP8 2048x16384", full, peers, 700, "TFLOP/s", for_peers=_in_bfloat16, fp8=True)
    yield Workload("2048x16384", indexer(*bounds), peers)
    yield Workload("FP8 causal 4096x4096", causal_indexer(4096, 4096, fp8=True), fp8=True)
    for name, ends in (("64x16384", [keys] * 64), ("ragged 32x0..65536", uneven(32, 65536))):
        step = indexer([0] * len(ends), ends, max(ends), page=64, fp8=True)
        yield Workload(f"FP8 paged decode {name}", step, fp8=True)
    yield Workload("host", indexer([0] * 2, [128] * 2, 128), peers, host=True)


def topk_workloads() -> Iterator[Workload]:
    shared: dict[str, Any] = {"peers": {"torch.topk": _torch_topk}, "compared": _picked_scores}
    yield Workload("2048x32768 k2048", scores(2048, 32768, 2048), floor=2, **shared)
    yield Workload("crowded 2048x32768 k2048", scores(2048, 32768, 2048, crowded), **shared)
    yield Workload("512x163840 k2048", scores(512, 163840, 2048), **shared)
    yield Workload("4x163840 k2048", scores(4, 163840, 2048), **shared)
    yield Workload("host", scores(2, 512, 64), host=True, **shared)


def _attend(q: Tensor, cache: Tensor, scale: float, v_dim: int, **_: Any) -> Tensor:
    rows = cache[:, None]
    return ((q.float() @ rows.float().mT * scale).softmax(-1).to(q.dtype)) @ rows[..., :v_dim]


def _gather_and_attend(q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> Tensor:
    return _attend(q[:, None], kv[indices], **options)[:, 0]


def _in_bfloat16(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {name: arguments[name].bfloat16() for name in "qk"}


def _torch_index_scores(
    q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor | None, **_: Any
) -> Tensor:
    summed = (weights.to(q.dtype)[:, None] @ (q @ k.T).relu_())[:, 0]
    return summed.float() if k_scale is None else summed * k_scale


def _torch_topk(scores: Tensor, k: int) -> Tensor:
    return scores.topk(k, sorted=False).indices


def _picked_scores(arguments: dict[str, Any], indices: Tensor) -> Tensor:
    """Their bits, in order: `torch.topk` has its own order and its own way with ties."""
    given: Tensor = arguments["scores"]
    picked = given.gather(1, indices.long().clamp(0, given.shape[1] - 1))
    return picked.sort().values.view(torch.int32)
