"""Any view reaches a program with the same values, and is copied only when it must be."""

import random

import pytest
import torch

from tileops.backend import TensorMeta
from tileops_portable.operands import reader


def read(tensor, shape=None, align=8):
    meta = TensorMeta(
        tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0
    )
    adapter = reader(meta, shape, align)
    return adapter(tensor) if adapter else tensor


def random_view(rng):
    sizes = [rng.choice([1, 2, 3, 8, 16]) for _ in range(3)]
    view = torch.randn([2 * size + 8 for size in sizes]).bfloat16().permute(rng.sample(range(3), 3))
    for dim in range(3):
        start, step = rng.choice([0, 0, 1, 8]), rng.choice([1, 1, 2])
        view = view[(slice(None),) * dim + (slice(start, start + step * sizes[dim], step),)]
    return view[:1].expand(3, -1, -1) if rng.random() < 0.2 else view


@pytest.mark.parametrize("flatten", [False, True])
def test_any_view_arrives_aligned_and_zero_padded(flatten):
    rng = random.Random(0)
    for _ in range(300):
        view = random_view(rng)
        expected = view.flatten(0, 1) if flatten else view
        found, width = read(view, expected.shape), view.shape[-1]
        assert torch.equal(found[..., :width], expected)
        assert not found[..., width:].any()
        assert found.data_ptr() % 16 == 0 and found.shape[-1] % 8 == 0 and found.stride(-1) == 1
        assert all(stride > 0 and stride % 8 == 0 for stride in found.stride()[:-1])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.transpose(0, 1),
        lambda x: x[:, 1:3, 8:24],
        lambda x: x.as_strided((1, 4, 32), (3, 32, 1)),
    ],
)
def test_an_aligned_view_is_used_in_place(view):
    tensor = view(torch.zeros(2, 4, 32, dtype=torch.bfloat16))
    assert read(tensor).data_ptr() == tensor.data_ptr()
