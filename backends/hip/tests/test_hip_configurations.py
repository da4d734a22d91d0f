"""Configurations that only CDNA's limits bring about, and that no conformance case reaches."""

import pytest
import torch

import tileops
from tileops_conformance.trial import Trial
from tileops_core.cases import Case
from tileops_core.specs import SPECS
from tileops_core.specs.latent.inputs import causal_indexer

pytestmark = pytest.mark.compile


def check(op, arguments, backward=False):
    trial = Trial(SPECS[op], Case("basic", op, arguments), torch.bfloat16, torch.device("cpu"))
    given = trial.arguments()
    with tileops.use_backend("hip-sim"):
        trial.assert_outputs(given, trial.run(given))
        if backward:
            upstream = trial.upstream(given)
            trial.assert_gradients(given, upstream, trial.gradients(trial.run, given, upstream))


def paged(queries, dim, v_dim, page):
    pages = -(-150 // page)
    return lambda make: {
        "q": make.randn(2, queries, 8, dim),
        "k": make.randn(2 * pages, page, 1, dim),
        "v": make.randn(2 * pages, page, 1, v_dim),
        "kv_len": make.lengths([150, 37]),
        "block_table": make.shuffled(2 * pages).view(2, pages),
        "causal": True,
    }


def packed(dim, v_dim):
    return lambda make: {
        "q": make.randn(140, 2, dim),
        "k": make.randn(150, 1, dim),
        "v": make.randn(150, 1, v_dim),
        "cu_seqlens_q": make.lengths([0, 35, 35, 133]),
        "cu_seqlens_k": make.lengths([0, 40, 47, 150]),
        "max_seqlen_q": 98,
        "max_seqlen_k": 103,
        "causal": True,
    }


def test_the_widest_decode_with_many_rows(emulator):
    check("attention", paged(5, 256, 256, page=7))


def test_a_packed_backward_that_owns_half_a_tile_of_statistics(emulator):
    check("attention_varlen", packed(256, 256), backward=True)


@pytest.mark.parametrize(("heads", "dim"), [(64, 256), (16, 32)])
def test_the_indexers_widest_and_narrowest_keys(emulator, heads, dim):
    check("index_scores", causal_indexer(9, 100, heads, dim=dim, fp8=True))


def test_an_indexer_whose_queries_fill_the_lds_is_declined(emulator):
    with pytest.raises(tileops.UnsupportedError, match="do not fit in the device's LDS"):
        check("index_scores", causal_indexer(9, 100, 128, dim=256))
