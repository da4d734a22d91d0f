"""However the keys of a ragged batch are dealt out, decode gives the same result."""

import random

import pytest
import torch

from tileops_core.plan import Plan
from tileops_core.routing import Route, describe_call
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel
from tileops_portable.attention.workers import count_workers
from tileops_portable.interpreter import INTERPRETER
from tileops_portable.kernels import PORTABLE


@pytest.mark.parametrize("seed", range(8))
def test_any_count_of_workers_covers_every_key_once(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 32, draw.randrange(400)]) for _ in range(draw.randint(1, 40))]
    batch, kv_len = len(lengths), torch.tensor(lengths, dtype=torch.int32)
    # With equal scores the lse counts the keys, and the output is the mean of their values.
    q = torch.zeros(batch, 1, 2, 32, dtype=torch.float16)
    v = torch.randn(batch, 400, 1, 32, generator=torch.Generator().manual_seed(seed)).half()
    spec, kernel = (
        SPECS["attention"],
        RecipeKernel("attention", PORTABLE["attention"][0], lambda device: INTERPRETER),
    )
    tensors, options = spec.split({"q": q, "k": v, "v": v, "kv_len": kv_len})
    call = describe_call(spec, tensors, options)
    config = {**kernel.configs(call)[0], "workers": draw.choice([1, 2, 7, 33, 200])}

    out, lse = Plan(spec, Route(call, "interpreter", kernel, {}), config).run(tensors)

    means = [v[b, :length, 0].double().sum(0) / max(length, 1) for b, length in enumerate(lengths)]
    torch.testing.assert_close(lse[:, 0, 0].exp(), kv_len.float())
    torch.testing.assert_close(out[:, 0, 1], torch.stack(means).half())


@pytest.mark.parametrize(
    ("sequences", "blocks", "expected"),
    [(128, 64, 64), (2048, 32, 66), (16, 64, 64), (1, 512, 66), (43, 64, 66), (2, 3, 6)],
)
def test_workers_are_given_up_only_to_save_a_merge(sequences, blocks, expected):
    assert count_workers(sequences, blocks, most=66, merge_cost=8) == expected
