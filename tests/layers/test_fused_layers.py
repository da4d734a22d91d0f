"""The layers' residuals, and their fused rotation."""

import pytest
import torch
from torch.testing import assert_close

from tileops.layers import GatedMLP, GroupedQueryAttention, PagedKVCache

LAYERS = {"mlp": lambda: GatedMLP(64, 96), "attention": lambda: GroupedQueryAttention(64, 2, 1)}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("form", ["same", "broadcast", "float64"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_residual_is_added_as_pytorch_would(kind, form, hooked, trains):
    layer, x = LAYERS[kind](), torch.randn(2, 5, 64)
    residual = {"same": x, "broadcast": x[0], "float64": x.double()}[form].flip(-1).requires_grad_()
    with torch.no_grad():
        plain = layer(x)
    if hooked:
        [*layer.children()][-1].register_forward_hook(lambda module, inputs, out: 2 * out)
    with torch.set_grad_enabled(trains):
        out = layer(x, residual=residual)
    assert_close(out, plain * (1 + hooked) + residual, atol=1e-5, rtol=1e-5)
    if trains:
        (grad,) = torch.autograd.grad(out.sum(), residual)
        assert (grad == out.numel() // residual.numel()).all()


@torch.no_grad()
def test_a_step_renews_its_rotary_tables_with_its_positions():
    layer, x = GroupedQueryAttention(64, 2, 1), torch.randn(4, 64)
    cache = PagedKVCache(2, 16, 1, 32)
    sequence = cache.allocate()
    step = cache.append({sequence: 1}, max_length=8)
    outs = [layer(x[:1], step)]
    for token in x[1:].split(1):
        outs.append(layer(token, step.copy_(cache.append({sequence: 1}, max_length=8))))
    assert_close(torch.cat(outs), layer(x[None])[0], atol=1e-5, rtol=1e-5)
