"""The references of `moe_route` and `moe` against loops and known values, and their errors."""

import math

import pytest
import torch
import torch.nn.functional as F

import tileops
from tileops.functional import moe, moe_route
from tileops.ops import MoEOp, MoERouteOp
from tileops.quant import Int4Experts, Int4Weight, MXFP4Weight
from tileops_core.specs.experts import gradients

FP8 = torch.float8_e4m3fn


def layer(tokens=5, k=2, experts=3, hidden=6, inner=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "x": (tokens, hidden),
        "w_gate_up": (experts, 2 * inner, hidden),
        "w_down": (experts, hidden, inner),
        "weights": (tokens, k),
    }
    floats = {n: torch.randn(s, dtype=dtype, generator=generator) for n, s in shapes.items()}
    return {**floats, "ids": torch.randint(-1, experts + 1, (tokens, k), generator=generator)}


def fp8_layer():
    """Every value on the way is exact in FP8."""
    return {
        "x": torch.ones(1, 256),
        "w_gate_up": torch.ones(1, 256, 256).to(FP8),
        "w_down": torch.ones(1, 256, 128).to(FP8),
        "ids": torch.zeros(1, 1, dtype=torch.int32),
        "weights": torch.tensor([[0.5]]),
        "w_scales": (torch.tensor([[[1.0, 2], [3, 4]]]) / 128, torch.tensor([[[0.3], [1.7]]])),
    }


def test_softmax_routing_has_known_weights():
    logits = torch.tensor([[1.0, 4, 2, 3]]).log()
    ids, weights = moe_route(logits, 2, renormalize=False)
    assert ids.tolist() == [[1, 3]] and ids.dtype == torch.int32
    torch.testing.assert_close(weights, torch.tensor([[0.4, 0.3]]))
    torch.testing.assert_close(moe_route(logits, 2, scale=7.0)[1], torch.tensor([[4.0, 3]]))


def test_a_group_scores_its_best_two_and_bias_only_chooses():
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.05, 0.4, 0.4, 0.4]])
    op = MoERouteOp(2, scoring="sigmoid", renormalize=False, groups=3)
    assert op(scores.logit())[0].tolist() == [[3, 4]]
    ids, weights = op(scores.logit(), bias=torch.eye(9)[8])
    assert ids.tolist() == [[8, 6]]
    torch.testing.assert_close(weights, torch.tensor([[0.4, 0.4]]))


def test_nan_and_infinite_logits_still_give_distinct_experts():
    logits = torch.tensor([[math.nan, -math.inf, 0.0, math.nan]])
    assert moe_route(logits, 4)[0].tolist() == [[2, 0, 1, 3]]


def test_moe_is_a_sum_over_valid_choices():
    given = layer()
    expected = torch.zeros_like(given["x"])
    for token, row in enumerate(given["x"]):
        for expert, weight in zip(given["ids"][token], given["weights"][token], strict=True):
            if 0 <= expert < 3:
                gate, up = (given["w_gate_up"][expert] @ row).chunk(2)
                expected[token] += weight * given["w_down"][expert] @ (F.silu(gate) * up)
    torch.testing.assert_close(moe(**given), expected)


def test_moe_gradients_match_finite_differences():
    x, w_gate_up, w_down, weights, ids = layer().values()
    leaves = [tensor.requires_grad_() for tensor in (x, w_gate_up, w_down, weights)]
    assert torch.autograd.gradcheck(lambda *t: moe(*t[:3], ids, t[3]), leaves, fast_mode=True)


@pytest.mark.parametrize("name", ["x", "w_gate_up", "w_down", "weights"])
def test_one_gradient_alone_is_the_same_as_among_all(name):
    def gradient(*tracked):
        given = {n: t.requires_grad_(n in tracked) for n, t in layer().items()}
        moe(**given).square().sum().backward()
        return given[name].grad

    torch.testing.assert_close(gradient(name), gradient("x", "w_gate_up", "w_down", "weights"))


def test_fp8_scales_apply_block_by_block():
    # The gate is 1 + 2 and up is 3 + 4, in each of 128 channels.
    expected = 0.5 * 128 * 21 * torch.tensor([[0.3, 1.7]]).repeat_interleave(128, 1)
    torch.testing.assert_close(moe(**fp8_layer(), activation="relu"), expected)


def test_fp8_experts_raise_only_when_the_backward_pass_runs():
    given = fp8_layer()
    given["x"].requires_grad_()
    out = moe(**given)
    with pytest.raises(tileops.UnsupportedError, match="FP8 experts has no backward"):
        out.sum().backward()


def test_the_roofline_counts_scales():
    op = MoEOp()
    op(**fp8_layer())
    assert op.eval_roofline() == (6 * 256 * 128, 3 * 256 * 128 + 4 * (2 * 256 + 2 + 6))
    assert tileops.explain(moe, **fp8_layer()).kernel == "reference"


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [4, 256])
def test_scratch_is_two_rows_for_each_pair(experts):
    tokens, k, hidden, inner = 1000, 3, 256, 128
    given = layer(tokens, k, experts, hidden, inner, torch.bfloat16)
    given = {name: tensor.cuda() for name, tensor in given.items()}
    torch.cuda.reset_peak_memory_stats()
    out = moe(**given)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch <= 1.05 * tokens * k * (hidden + inner) * out.itemsize


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be at least 1"),
        ({"k": 9}, "k must be at most the 8 experts"),
        ({"k": 3, "groups": 4}, "k must be at most the 2 experts"),
        ({"groups": 3}, "groups must divide the 8 experts"),
        ({"groups": 8, "top_groups": 4}, "runs of at least 2"),
        ({"groups": 2, "top_groups": 3}, "top_groups must be at most groups"),
        ({"scoring": "tanh"}, "scoring must be one of"),
        ({"bias": torch.zeros(7)}, r"bias must have shape \[8\]"),
    ],
)
def test_bad_routing_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        moe_route(torch.zeros(3, 8), **{"k": 2, **options})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w_scales": None}, ValueError, "no scale for w_down"),
        ({"w_scales": torch.ones(2)}, TypeError, "w_scales must be 2 tensors"),
        ({"w_scales": (torch.ones(1, 2, 2),) * 2}, ValueError, r"w_scales\[1\] .* \[1, 2, 1\]"),
        ({"w_down": torch.ones(1, 256, 128)}, TypeError, "w_down must have w_gate_up's dtype"),
        ({"w_down": torch.ones(1, 128, 256).to(FP8)}, ValueError, "w_down must have shape"),
        ({"ids": torch.zeros(1, 1)}, TypeError, "ids must have dtype"),
        ({"weights": torch.ones(1, 2)}, ValueError, r"weights must have shape \[1, 1\]"),
    ],
)
def test_bad_experts_name_their_cause(change, error, message):
    with pytest.raises(error, match=message):
        moe(**{**fp8_layer(), **change})


def by_hand(given, middle, biases=None):
    """A loop over the pairs. `middle` takes the first product's results."""
    total, (first, second) = torch.zeros_like(given["x"]), biases or (torch.zeros(3, 1),) * 2
    for token, row in enumerate(given["x"]):
        for expert, weight in zip(given["ids"][token], given["weights"][token], strict=True):
            if 0 <= expert < 3:
                inner = middle(given["w_gate_up"][expert] @ row + first[expert])
                total[token] += weight * (given["w_down"][expert] @ inner + second[expert])
    return total


def test_gpt_osss_experts():
    def middle(both):
        gate, up = both[::2].clamp(max=2), both[1::2].clamp(-2, 2)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)

    given, biases = layer(), (torch.randn(3, 8).double(), torch.randn(3, 6).double())
    op = MoEOp(interleaved=True, limit=2, slope=1.702, offset=1)
    found = op(**given, gate_up_bias=biases[0], down_bias=biases[1])
    torch.testing.assert_close(found, by_hand(given, middle, biases))


def test_experts_with_no_gate():
    given = layer()
    given["w_gate_up"] = given["w_gate_up"][:, :4]
    found = moe(**given, gated=False, activation="relu2")
    torch.testing.assert_close(found, by_hand(given, lambda up: up.relu() ** 2))


def in_4_bits(kind, experts, n, k):
    if kind == "int4":
        return Int4Experts.stack(Int4Weight.quantize(w, 16) for w in torch.randn(experts, n, k) / 8)
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    return MXFP4Weight.from_checkpoint(blocks, torch.randint_like(blocks[..., 0], 121, 124))


@pytest.mark.parametrize("at_a_time", [1, 2, 3])
@pytest.mark.parametrize("kind", ["mxfp4", "int4"])
def test_4_bit_experts_act_as_their_dense_matrices(monkeypatch, kind, at_a_time):
    monkeypatch.setattr(gradients, "_MOST_EXPANDED", at_a_time * 3 * 32 * 96)
    packed, given = [in_4_bits(kind, 3, 64, 96), in_4_bits(kind, 3, 96, 32)], layer(9, hidden=96)
    biases = [torch.randn(3, n).double() for n in (64, 96)]

    def results(*stacks):
        x, weights, *own = leaves = [
            t.clone().requires_grad_() for t in (given["x"], given["weights"], *biases)
        ]
        out = moe(x, *stacks, given["ids"], weights, *own)
        return out, torch.autograd.grad(out.square().sum(), leaves)

    expected = results(*(each.dequantize(torch.float64) for each in packed))
    torch.testing.assert_close(results(*packed), expected, atol=1e-4, rtol=1e-5)


def test_the_roofline_counts_4_bit_experts_bytes():
    op, ids = MoEOp(), torch.tensor([[1]])
    stacks = in_4_bits("mxfp4", 3, 64, 96), in_4_bits("mxfp4", 3, 96, 32)
    op(torch.ones(1, 96), *stacks, ids, torch.ones(1, 1))
    weights = 3 * 32 * 96
    assert op.eval_roofline() == (2 * weights, weights // 2 + weights // 32 + 2 * 96 * 4 + 8 + 4)


INT4 = {"w_gate_up": in_4_bits("int4", 3, 64, 48), "w_down": in_4_bits("int4", 3, 48, 32)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"limit": 0}, ValueError, "limit must be positive"),
        ({"slope": -1.0}, ValueError, "slope must be positive"),
        ({"offset": math.nan}, ValueError, "offset must be finite"),
        ({"slope": 2, "activation": "gelu"}, ValueError, "slope goes with the activation 'silu'"),
        ({"activation": "relu2"}, ValueError, "activation must be one of"),
        ({"gated": False}, ValueError, r"w_gate_up must have shape \[3, 4, 48\]"),
        ({"gated": False, "offset": 1}, ValueError, "go with gated experts"),
        (
            {"down_bias": torch.ones(3, 4).double()},
            ValueError,
            r"down_bias must have shape \[3, 48",
        ),
        ({"gate_up_bias": torch.ones(3, 8)}, TypeError, "gate_up_bias must have dtype"),
        ({"w_down": INT4["w_down"]}, TypeError, "got Tensor and Int4Experts"),
        ({**INT4, "gated": False}, ValueError, r"must be \[E, I, H\] and \[E, H, I\]"),
        ({**INT4, "w_gate_up": in_4_bits("int4", 3, 64, 64)}, ValueError, r"\[3, 64, 64\] and"),
        ({**INT4, "x": torch.ones(5, 64).double()}, ValueError, "w_down must have shape"),
        ({**INT4, "w_scales": (torch.ones(1),) * 2}, ValueError, "w_scales goes with FP8"),
    ],
)
def test_bad_gates_biases_and_4_bit_experts(changes, error, message):
    with pytest.raises(error, match=message):
        moe(**layer(hidden=48) | changes)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([], "at least 1"), ([(16, 32), (16, 48)], "must be alike"), ([(8, 32)], "multiples of 16")],
)
def test_int4_weights_that_do_not_stack(shapes, message):
    with pytest.raises(ValueError, match=message):
        Int4Experts.stack(Int4Weight.quantize(torch.ones(shape)) for shape in shapes)
