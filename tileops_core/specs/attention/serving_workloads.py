"""The attention calls of a server, with Llama's heads and shuffled pages of 16."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tileops_core.cases import Arguments, Workload
from tileops_core.specs.attention.inputs import dense, packed_on_pages, paged
from tileops_core.specs.attention.option_cases import biased, in_fp8
from tileops_core.specs.attention.peers import LLAMA, flash_attention_3

_FLOOR = 0.95


def step(*groups: tuple[int, int, int]) -> Arguments:
    """Each group is so many sequences, their new tokens, and the keys that each then has."""
    q_len = [new for count, new, _ in groups for _ in range(count)]
    kv_len = [keys for count, _, keys in groups for _ in range(count)]
    return packed_on_pages(q_len, kv_len, max(kv_len), 16, heads=LLAMA, dim=128, causal=True)


def mixed_steps() -> Iterator[Workload]:
    for name, arguments, times in (
        ("64 decodes at 4096", step((64, 1, 4096)), (371, 266)),
        ("2 decodes at 32768", step((2, 1, 32768)), (104, 77.7)),
        ("64 decodes and a chunk", step((64, 1, 2048), (1, 512, 1536)), (212, 162)),
        ("4 long decodes and a prompt", step((4, 1, 32768), (1, 128, 128)), (195, 142)),
        ("2048 tokens after 14336", step((1, 2048, 16384)), (805, 797)),
    ):
        yield Workload(name, arguments, floor=_FLOOR, recorded=flash_attention_3(*times))
    # These have no recorded time. Reading the keys is the bound of the first two.
    ragged = ((1, 1 + b % 4, 40 + (997 * b % 90) ** 2) for b in range(200))
    yield Workload("200 ragged drafts", step(*ragged), floor=0.8, floor_unit="copy")
    lopsided = step((1, 1, 60000), (40, 1, 700), (3, 50, 3000))
    yield Workload("one long among short", lopsided, floor=0.7, floor_unit="copy")
    yield Workload("4 prompts of 4096", step((4, 4096, 4096)))


def dense_steps() -> Iterator[Workload]:
    def decode(batch: int, queries: int, heads: tuple[int, int], page: int) -> Arguments:
        sizes = dense(batch, queries, 4096, heads, 128, causal=True, kv_len=[4096] * batch)
        return paged(sizes, page)

    for name, arguments, times in (
        ("8 drafts 32x4096 64/4", decode(32, 8, (64, 4), 16), (105, 78.2)),
        ("pages of 1, 64x4096", decode(64, 1, LLAMA, 1), (373, 269)),
        ("FP8 cache 64x4096", in_fp8(decode(64, 1, LLAMA, 16), k=(), v=()), (252, 222)),
    ):
        yield Workload(name, arguments, floor=_FLOOR, recorded=flash_attention_3(*times))
    prompt = in_fp8(dense(1, 16384, 16384, LLAMA, 128, causal=True), "qkv", q=(), k=(), v=())
    recorded = flash_attention_3(2182, 2165)
    yield Workload("FP8 causal 1x16384", prompt, floor=0.85, recorded=recorded, fp8=True)
    masked = biased(dense(8, 2048, 2048, LLAMA, 128), 8, 1, 2048, 2048)
    yield Workload("bias 8x2048 32/8", masked, {"cuDNN": _with_bias}, 0.9)


def _with_bias(bias: Tensor, **given: Any) -> Tensor:
    """SDPA's other kernels take either no bias or no shared key heads."""
    q, k, v = (given[name].transpose(1, 2) for name in "qkv")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, bias, enable_gqa=True).transpose(1, 2)
