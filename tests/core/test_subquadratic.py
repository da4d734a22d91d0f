"""The sub-quadratic ops against formulas of their own in float64, and what they promise."""

from itertools import pairwise

import hypothesis
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import tileops
from tileops import functional, ops
from tileops_core.cases import Inputs
from tileops_core.specs.subquadratic.inputs import recurrent, selected

CPU = torch.device("cpu")
RECURRENCES = {"linear": functional.linear_attention, "delta": functional.gated_delta_rule}
# The largest error, as a share of the largest value.
BACKENDS = {"reference": (torch.float64, 1e-6), "interpreter": (torch.bfloat16, 2**-6)}


def step_by_step(q, k, v, log_decay, state, beta=None):
    q, k, v, log_decay, state = (x.double().numpy().copy() for x in (q, k, v, log_decay, state))
    out = np.zeros_like(v)
    for b, t, h in np.ndindex(*q.shape[:3]):
        s, key = np.exp(log_decay[b, t, h]).reshape(-1, 1) * state[b, h], k[b, t, h]
        if beta is None:
            state[b, h] = s + np.outer(key, v[b, t, h])
        else:
            strength = float(beta[b, t, h])
            erase = np.eye(len(key)) - strength * np.outer(key, key)
            state[b, h] = erase @ s + strength * np.outer(key, v[b, t, h])
        out[b, t, h] = q[b, t, h] @ state[b, h] / np.sqrt(len(key))
    return torch.from_numpy(out), torch.from_numpy(state)


def assert_near(found, expected, share):
    assert (found.double() - expected).abs().max() <= share * expected.abs().max()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", RECURRENCES)
@pytest.mark.parametrize("cuts", [(), (70,), (0, 1, 2, 66, 149)])
def test_a_sequence_in_parts_equals_the_loop_over_the_whole(backend, kind, cuts):
    dtype, share = BACKENDS[backend]
    given = recurrent(2, 150, 2, 32, 24, delta=kind == "delta")(Inputs(dtype, CPU))
    given["log_decay"][0, 40], given["log_decay"][1, 100] = -100, -torch.inf
    expected = step_by_step(**given)
    state, outs = given.pop("state"), []
    with tileops.use_backend(backend):
        for start, end in zip((0, *cuts), (*cuts, 150), strict=True):
            part = {name: x[:, start:end] for name, x in given.items()}
            out, state = RECURRENCES[kind](**part, state=state, return_state=True)
            outs.append(out)
    assert_near(torch.cat(outs, 1), expected[0], share)
    assert_near(state, expected[1], share)


@pytest.mark.parametrize("decay", [0.0, 0.05])
def test_reading_one_key_back_errs_by_under_two_roundings(decay):
    """The worst case of the chunked form, in which each correction undoes the earlier ones."""
    given = recurrent(1, 160, delta=True, decay=decay)(Inputs(torch.bfloat16, CPU))
    given["q"] = given["k"] = given["k"][:, :1].expand_as(given["k"])
    given["state"].zero_()
    expected, _ = step_by_step(**given)
    with tileops.use_backend("interpreter"):
        out = functional.gated_delta_rule(**given)
    assert (out - expected).norm() < 2 * (expected.bfloat16() - expected).norm()


LAYOUTS = {
    "linear": {},
    "delta": {"delta": True, "normalize_qk": True},
    "kimi": {"delta": True, "normalize_qk": True, "channels": True},
}


def recurrence_of(layout):
    return RECURRENCES["delta" if LAYOUTS[layout] else "linear"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@hypothesis.settings(max_examples=4, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    st.lists(st.sampled_from([0, 1, 31, 32, 33, 65]), min_size=1, max_size=4).filter(sum)
)
def test_packed_sequences_with_shared_heads_equal_a_loop_over_each(backend, layout, lengths):
    dtype, share = BACKENDS[backend]
    sizes = {"group": 3, "lengths": lengths, **LAYOUTS[layout]}
    call = recurrent(1, sum(lengths), 2, 16, 24, **sizes)(Inputs(dtype, CPU))
    with tileops.use_backend(backend):
        out, states = recurrence_of(layout)(**call, return_state=True)
    edges, firsts = call.pop("cu_seqlens").tolist(), call.pop("state")
    normalized = call.pop("normalize_qk", False)
    for name in "qk":
        x = call[name].double()[:, :, [0, 0, 0, 1, 1, 1]]
        call[name] = x / (x.square().sum(-1, True) + 1e-6).sqrt() if normalized else x
    expected = [
        step_by_step(**{name: x[:, start:end] for name, x in call.items()}, state=first[None])
        for (start, end), first in zip(pairwise(edges), firsts, strict=True)
    ]
    assert_near(out, torch.cat([each for each, _ in expected], 1), share)
    assert_near(states, torch.cat([each for _, each in expected]), share)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradients_of_each_layout_match_finite_differences(layout):
    sizes = {"group": 2, "lengths": (2, 0, 3), "narrow_gates": True, **LAYOUTS[layout]}
    call = recurrent(1, 5, 1, 8, decay=0.5, **sizes)(Inputs(torch.float64, CPU))
    names = [name for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()]

    def run(*tensors):
        changed = dict(zip(names, tensors, strict=True))
        return recurrence_of(layout)(**call | changed, return_state=True)

    leaves = [call[name].double().requires_grad_() for name in names]
    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.ones(1, 5, 3, 8)}, "v's heads must be a multiple of q's, 2, got 3"),
        ({"log_decay": torch.ones(1, 5, 4, 9)}, r"log_decay must have shape \[1, 5, 4, 8\]"),
        ({"beta": torch.ones(1, 5, 2)}, r"beta must have shape \[1, 5, 4\]"),
        ({"state": torch.ones(1, 4, 8, 8)}, r"state must have shape \[2, 4, 8, 8\]"),
        ({"cu_seqlens": torch.tensor([0, 2, 4])}, r"cu_seqlens\[2\] must be within 5..5, got 4"),
        ({"cu_seqlens": torch.tensor([0])}, "cu_seqlens must have at least 2 entries"),
    ],
)
def test_a_bad_layout_names_its_cause(change, message):
    call = recurrent(1, 5, 2, 8, delta=True, group=2, lengths=(2, 3))(Inputs(torch.float32, CPU))
    with pytest.raises(ValueError, match=message):
        functional.gated_delta_rule(**call | change)


def test_the_gradients_match_finite_differences():
    given = recurrent(1, 67, 1, 8)(Inputs(torch.float64, CPU))
    leaves = [x.double().requires_grad_() for x in given.values()]

    def call(q, k, v, log_decay, state):
        return functional.linear_attention(q, k, v, log_decay, state=state, return_state=True)

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)


@pytest.mark.parametrize(("length", "kernel"), [(1, "recurrent_step"), (2, "chunked_scan")])
@pytest.mark.parametrize("kind", RECURRENCES)
def test_one_token_takes_the_decode_kernel(kind, length, kernel):
    given = recurrent(1, length, delta=kind == "delta")(Inputs(torch.bfloat16, CPU))
    with tileops.use_backend("interpreter"):
        assert tileops.explain(RECURRENCES[kind], **given).kernel == kernel


@pytest.mark.parametrize("queries", [50, 7])
def test_block_sparse_attention_is_masked_dense_attention(queries):
    given = selected(2, queries, 50, 3, 8, (6, 2), 16)(Inputs(torch.float64, CPU))
    keys = torch.arange(50)
    chosen = (given["block_indices"][..., None] == keys // 8).any(-2).transpose(1, 2)
    mask = (chosen & (keys <= keys[-queries:, None])).repeat_interleave(3, 1)
    q, k, v = (given[name].nan_to_num().transpose(1, 2) for name in "qkv")
    expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(functional.block_sparse_attention(**given), expected)


def test_the_ops_count_their_work():
    x, gates = torch.ones(2, 5, 3, 8), torch.zeros(2, 5, 3)
    linear, delta = ops.LinearAttentionOp(), ops.GatedDeltaRuleOp(return_state=True)
    assert linear(x, x, x).shape == x.shape
    assert delta(x, x, x, gates, gates)[1].shape == (2, 3, 8, 8)
    assert linear.eval_roofline() == (30 * 4 * 64, 4 * (4 * 240 + 6 * 64))
    assert delta.eval_roofline() == (30 * 6 * 64, 4 * (4 * 240 + 2 * 30 + 6 * 64))

    # The last of 10 keys selects rows 0..3 and 8..9.
    sparse, kv = ops.BlockSparseAttentionOp(4), torch.ones(1, 10, 1, 8)
    sparse(x[:1, :1], kv, kv, torch.tensor([[[[2, -1, 0]]]], dtype=torch.int32))
    assert sparse.eval_roofline() == (3 * 6 * 2 * 16, 4 * (2 * 24 + 3 + 6 * 16))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": torch.ones(1, 4, 1, 64)}, ValueError, r"k must have shape \[1, 4, 2, 64\]"),
        ({"v": torch.ones(1, 4, 2, 12)}, ValueError, "v's head size must be a multiple of 8"),
        ({"log_decay": torch.ones(1, 2, 4)}, ValueError, "log_decay must have shape"),
        ({"beta": None}, TypeError, "beta must be a torch.Tensor"),
        ({"state": torch.ones(1, 2, 64, 64).half()}, TypeError, "state must have dtype"),
        ({"state": torch.ones(1, 2, 64, 8)}, ValueError, "state must have shape"),
    ],
)
def test_a_bad_recurrence_names_its_cause(change, error, message):
    given = recurrent(1, 4, delta=True)(Inputs(torch.float32, CPU))
    with pytest.raises(error, match=message):
        functional.gated_delta_rule(**given | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"block_indices": torch.zeros(1, 2, 1, 3)}, TypeError, "block_indices must have dtype"),
        ({"block_indices": torch.zeros(1, 2, 16, 3).int()}, ValueError, "each query and key head"),
    ],
)
def test_a_bad_selection_names_its_cause(change, error, message):
    given = selected(1, 2, 40, 3, 8)(Inputs(torch.float32, CPU))
    with pytest.raises(error, match=message):
        functional.block_sparse_attention(**given | change)
