"""Paths of the kernels that conformance reaches only on hardware, or only in FP8."""

import pytest
import torch

import tileops
from tileops_ascend.int4 import kernel as int4
from tileops_ascend.matmul import linear_loss
from tileops_ascend.simulator.target import SIMULATOR
from tileops_conformance.trial import Trial
from tileops_core.cases import Case
from tileops_core.specs import SPECS
from tileops_core.specs.attention.inputs import dense, paged
from tileops_core.specs.experts.route_cases import DEEPSEEK, routing
from tileops_core.specs.int4.inputs import product
from tileops_core.specs.latent.inputs import indexer

pytestmark = pytest.mark.compile


@pytest.fixture
def check(toolchain):
    """Judges a call as the suite does, and gives the names of the programs that it launched."""

    def run(op, arguments):
        trial = Trial(SPECS[op], Case("basic", "", arguments), torch.bfloat16, torch.device("cpu"))
        given = trial.arguments()
        route = trial.route(given)
        trial.assert_outputs(given, trial.run_guarded(given, route, {}))
        steps = route.kernel.steps(route.call, {}).describe()
        return [text for label, text in steps if label == "program"]

    with tileops.use_backend("ascend-sim"):
        yield run


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_decode_splits_long_keys_over_24_cores(check, monkeypatch, deterministic):
    monkeypatch.setattr(SIMULATOR, "_cores", 24)
    options = {"kv_len": [2900, 0, 130], "window": (2500, 0), "sinks": True}
    step = paged(dense(3, 1, 3000, (4, 1), 128, **options, deterministic=deterministic), 128)
    assert check("attention", step) == ["attention", "merge"][: 2 - deterministic]


def test_rows_too_long_for_a_load_into_l1(check):
    """As in the backward pass of a head over a large vocabulary."""
    check(
        "gemm",
        lambda make: {"a": make.randn(3, 65600), "b": make.randn(65600, 8), "trans_b": False},
    )


def test_a_loss_in_bands(check, monkeypatch):
    monkeypatch.setattr(linear_loss, "MOST_LOGIT_BYTES", 128 * 72 * 2)

    def arguments(make):
        layer = {
            "hidden": make.randn(300, 40),
            "weight": make.randn(72, 40),
            "bias": make.randn(72),
        }
        pulls = {"pulls_hidden": True, "pulls_weight": True}
        return layer | pulls | {"target": make.shuffled(300) % 72, "ignore_index": 5}

    assert check("linear_cross_entropy", arguments).count("cross_entropy") == 3


def test_int4_weights_in_bands(check, monkeypatch):
    monkeypatch.setattr(int4, "BAND_BYTES", 1)
    assert check("gemm_int4", product(3, 600, 200, bias=True)) == ["dequantize", "gemm"] * 3


def test_the_most_experts(check):
    check("moe_route", routing(9, 512, 10, **DEEPSEEK))


@pytest.mark.parametrize(("heads", "page"), [(1, 1), (100, None), (40, 200)])
def test_index_scores_with_scales(check, heads, page):
    keys = 90 if page == 1 else 2100
    unscaled = indexer([0, 3, keys // 2 + 9], [1, keys, keys - 7], keys, heads, page=page)

    def arguments(make):
        given = unscaled(make)
        return given | {"k_scale": make.randn(*given["k"].shape[:-1], dtype=torch.float32)}

    check("index_scores", arguments)
