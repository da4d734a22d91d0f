import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tileops import functional, layers
from tileops.ops import AttentionOp, GemmOp, RMSNormOp
from tileops_core.torch_private import quick_autocast_test


def test_gemm_roofline_is_the_last_calls():
    op = GemmOp()
    with pytest.raises(RuntimeError, match="before eval_roofline"):
        op.eval_roofline()
    op(torch.ones(9, 9), torch.ones(9, 9))
    op(torch.ones(3, 7).half(), torch.ones(5, 7).half())
    assert op.eval_roofline() == (2 * 3 * 5 * 7, (3 * 7 + 5 * 7 + 3 * 5) * 2)


def test_gemm_roofline_follows_options_and_autocast():
    op = GemmOp(trans_a=True, trans_b=False, out_dtype=torch.float32)
    with torch.autocast("cpu"):
        op(torch.ones(2, 7, 3), torch.ones(7, 5), torch.ones(5))
    assert op.eval_roofline() == (2 * 6 * 5 * 7, (6 * 7 + 7 * 5 + 5) * 2 + 6 * 5 * 4)


def test_rms_norm_roofline_counts_each_tensor_once():
    op = RMSNormOp()
    op(torch.ones(3, 8).half(), torch.ones(8))
    assert op.eval_roofline()[1] == 2 * 3 * 8 * 2 + 8 * 4


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (100, 300), (300, 100)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (40, 7)}, {"window": (-1, 7)}]
)
def test_attention_flops_follow_the_visible_pairs(queries, keys, options):
    op = AttentionOp(scale=0.0, return_lse=True, **options)
    _, lse = op(torch.ones(2, queries, 4, 8), torch.ones(2, keys, 2, 8), torch.ones(2, keys, 2, 16))
    pairs = float(lse.exp().sum())  # With a scale of 0, each visible key adds 1.
    # A mask's diagonal edge counts half.
    assert op.eval_roofline()[0] == pytest.approx(2 * pairs * (8 + 16), rel=0.011)


def test_ops_pass_on_every_argument():
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    options = {"causal": True, "scale": 0.5, "window": [2, 1], "softcap": 2.0, "return_lse": True}
    lengths = dict(
        zip(("q_len", "kv_start", "kv_len"), torch.tensor([[4, 6], [1, 2], [5, 6]]), strict=True)
    )
    tensors = {"sinks": torch.randn(2), **lengths}
    assert_close(
        AttentionOp(**options)(q, k, v, **tensors),
        functional.attention(q, k, v, **tensors, **options),
    )
    assert_close(
        RMSNormOp(0.5, weight_offset=1.0)(q, k[0, 0, 0]),
        torch.rms_norm(q, [8], k[0, 0, 0] + 1, 0.5),
    )
    assert_close(GemmOp(activation="relu")(q, k), (q @ k.mT).relu())


def test_an_op_keeps_no_tensor_alive():
    op, x = RMSNormOp(), torch.ones(2, 8)
    op(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_a_used_op_can_be_copied_and_pickled():
    op = GemmOp(trans_b=False)
    op(torch.ones(2, 3), torch.ones(3, 4))
    for other in (copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        assert other.eval_roofline() == (48, 104)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"),
    [
        ("Linear", (6, 4), {}, (2, 3, 6)),
        ("Linear", (6, 4), {"bias": False, "dtype": torch.float64}, (6,)),
        ("Linear", (6, 4), {}, (0, 6)),
        ("RMSNorm", (6,), {}, (2, 6)),
        ("RMSNorm", ([3, 6],), {"eps": 0.1}, (2, 3, 6)),
        ("RMSNorm", (6,), {"elementwise_affine": False, "dtype": torch.float64}, (6,)),
    ],
)
def test_layers_stand_in_for_torch_nn(name, arguments, options, shape):
    theirs, ours = (getattr(module, name)(*arguments, **options) for module in (nn, layers))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(shape, dtype=options.get("dtype"), requires_grad=True)

    def results(layer):
        out = layer(x)
        return out, torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])

    assert_close(results(ours), results(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_rms_norm_has_torch_nns_default_eps(dtype):
    x = torch.randn(2, 8, dtype=dtype) * 1e-8
    assert_close(layers.RMSNorm(8, dtype=dtype)(x) * 1e4, nn.RMSNorm(8, dtype=dtype)(x) * 1e4)


def test_rms_norm_without_a_weight_still_checks_the_width():
    with pytest.raises(ValueError, match=r"end in \[8\], got \[2, 6\]"):
        layers.RMSNorm(8, elementwise_affine=False)(torch.ones(2, 6))


def test_autocast_is_seen_on_the_devices_that_pytorchs_quick_test_leaves_out():
    is_enabled = quick_autocast_test(["mps", "maia"])
    for device_type in ("mps", "maia", "cpu"):
        assert not is_enabled()
        torch.set_autocast_enabled(device_type, True)
        try:
            assert is_enabled()
        finally:
            torch.set_autocast_enabled(device_type, False)
