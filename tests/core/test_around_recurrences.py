"""`causal_conv1d` and `gated_rms_norm` against PyTorch's own functions, and their bad calls."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tileops
from tileops.functional import causal_conv1d, gated_rms_norm


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def torch_conv1d(x, weight, bias, dilation):
    padded = F.pad(x.mT, ((weight.shape[1] - 1) * dilation, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=len(bias))).mT


@pytest.fixture(params=["reference", "interpreter"])
def backend(request):
    with tileops.use_backend(request.param):
        yield


@pytest.mark.parametrize("dilation", [1, 3])
def test_a_convolution_in_parts_is_pytorchs_whole(backend, dilation):
    x, weight, bias = normal((2, 23, 8), (8, 3), (8,))
    options, state, outs = {"activation": "silu", "dilation": dilation}, None, []
    for part in x.split([1, 17, 0, 1, 4], 1):
        out, state = causal_conv1d(part, weight, bias, state=state, return_state=True, **options)
        outs.append(out)
    assert_close(torch.cat(outs, 1), torch_conv1d(x, weight, bias, dilation))
    assert torch.equal(state, x[:, -2 * dilation :])


def test_packed_convolutions_are_separate_ones(backend):
    x, weight, bias, state = normal((1, 20, 8), (8, 3), (8,), (3, 2, 8))
    given = {"state": state, "cu_seqlens": torch.tensor([0, 9, 9, 20]), "return_state": True}
    out, final = causal_conv1d(x, weight, bias, activation="silu", **given)
    wholes = [torch.cat(pair) for pair in zip(state, x[0].split([9, 0, 11]), strict=True)]
    expected = [torch_conv1d(whole[None], weight, bias, 1)[:, 2:] for whole in wholes]
    assert_close(out, torch.cat(expected, 1))
    assert torch.equal(final, torch.stack([whole[-2:] for whole in wholes]))


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_norms_are_pytorchs(activation):
    x, gate, weight = normal((5, 12), (5, 12), (12,))
    opening = getattr(F, activation)(gate)
    expected = F.rms_norm(x, (12,), weight, 0.1) * opening
    assert_close(gated_rms_norm(x, gate, weight, 0.1, activation=activation), expected)
    expected = F.rms_norm((x * opening).view(5, 3, 4), (4,), None, 0.1).view(5, 12) * weight
    options = {"activation": activation, "gate_first": True, "group_size": 4}
    assert_close(gated_rms_norm(x, gate, weight, 0.1, **options), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 8)}, ValueError, r"x must be \[batch, sequence, channels\]"),
        ({"weight": torch.ones(8, 1, 4)}, ValueError, r"weight must be \[channels, width\]"),
        ({"weight": torch.ones(4, 8)}, ValueError, "a row for each of x's channels"),
        ({"weight": torch.ones(8, 9)}, ValueError, "width must be within 1..8, got 9"),
        ({"bias": torch.ones(8).half()}, TypeError, "bias must have weight's dtype"),
        ({"state": torch.ones(1, 8, 4)}, ValueError, r"state must have shape \[1, 3, 8\]"),
        ({"activation": "relu"}, ValueError, "activation must be one of 'silu'"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"cu_seqlens": torch.tensor([0])}, ValueError, "at least 2 entries"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, r"cu_seqlens\[1\] must be within 5..5"),
        ({"x": torch.ones(2, 5, 8), "cu_seqlens": torch.tensor([0, 5])}, ValueError, "batch of 1"),
    ],
)
def test_a_bad_convolution_names_its_cause(change, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**{"x": torch.ones(1, 5, 8), "weight": torch.ones(8, 4)} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": torch.ones(8)}, ValueError, r"gate must have shape \[2, 8\]"),
        ({"gate": torch.ones(2, 8).half()}, TypeError, "gate must have x's dtype"),
        ({"group_size": 3}, ValueError, "group_size must divide x's last dimension, 8, got 3"),
        ({"activation": "gelu"}, ValueError, "one of 'silu', 'sigmoid'"),
    ],
)
def test_a_bad_gated_norm_names_its_cause(change, error, message):
    given = {"x": torch.ones(2, 8), "gate": torch.ones(2, 8), "weight": torch.ones(8)}
    with pytest.raises(error, match=message):
        gated_rms_norm(**given | change)
