"""Latent attention with its heads on two ranks, against the same layers in one process."""

from copy import deepcopy

import pytest
import torch
from common import assert_near, launches
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import tileops
from tileops import layers, parallel
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

SIZES = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
SIZES |= {"qk_nope_head_dim": 32, "v_head_dim": 32}
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 6}
PLAN = {"*_b_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}


def make(sparse, heads=4):
    kind = layers.DeepSeekSparseAttention if sparse else layers.MultiHeadLatentAttention
    layer = kind(64, heads, **SIZES, **INDEXER if sparse else {})
    for name, weight in layer.named_parameters():
        weight.data *= 3 if "proj" in name else 1  # Or every key would get much the same score.
    return layer


def trained(layer, x, grad):
    x = x.clone().requires_grad_()
    out = layer(x)
    out.backward(grad)
    found = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return found | {"out": out.detach(), "dx": x.grad}


def compare(whole, split, tolerance=1e-4):
    x, grad = torch.randn(2, 2, 12, 64)
    with tileops.use_backend("reference"):
        expected, found = trained(whole, x, grad), trained(split, x, grad)
    assert found.keys() == expected.keys() >= {"kv_a_proj_with_mqa.weight"}
    for name, tensor in expected.items():
        assert_near(found[name], tensor.double(), name, tolerance)


@torch.no_grad()
def served(layer, x, sparse):
    width = {"width": 48, "index_head_dim": 32 if sparse else None}
    cache = layers.PagedLatentCache(4, 16, **width, dtype=x.dtype)
    sequences = [cache.allocate() for _ in x]
    steps = x.split([x.shape[1] - 1, 1], 1)
    return [layer(part, cache.append(dict.fromkeys(sequences, part.shape[1]))) for part in steps]


def check_training(mesh):
    gathered = ColwiseParallel(output_layouts=Replicate())
    every_head = {"*_b_proj": gathered, "o_proj": RowwiseParallel(input_layouts=Replicate())}
    for sparse in (False, True):
        for plan, hooked in ((PLAN, False), (PLAN, True), (every_head, False)):
            whole = make(sparse)
            split = parallelize_module(deepcopy(whole), mesh, plan)
            for layer in (whole, split) * hooked:
                layer.kv_b_proj.register_forward_hook(lambda module, x, out: 2 * out)
            compare(whole, split)


def check_a_quantised_projection(mesh):
    whole = make(False)
    whole.kv_b_proj = layers.Int4Linear.from_linear(whole.kv_b_proj)
    plan = {"*_b_proj": parallel.ColwiseParallel(), "o_proj": parallel.RowwiseParallel()}
    compare(whole, parallelize_module(deepcopy(whole), mesh, plan))


def check_one_compiled_graph(mesh):
    whole, x = make(True), torch.randn(2, 12, 64)
    split = parallelize_module(deepcopy(whole), mesh, PLAN)
    with tileops.use_backend("reference"):
        compiled = torch.compile(split, fullgraph=True, backend="aot_eager")
        assert_near(compiled(x), whole(x).double(), "out", 1e-4)


def check_each_rank_decodes_its_heads_on_the_latents(mesh):
    for sparse, op, queries in ((False, "mla_decode", (2, 1)), (True, "sparse_mla", (2,))):
        whole, x = make(sparse).bfloat16(), torch.randn(2, 20, 64).bfloat16()
        split = parallelize_module(deepcopy(whole), mesh, PLAN)
        with launches() as seen:
            found = served(split, x, sparse)
        for ours, theirs in zip(found, served(whole, x, sparse), strict=True):
            assert_near(ours, theirs.double(), op)
        assert (op, (*queries, 2, 48)) in {each[:2] for each in seen}


def check_plans_that_do_not_fit(mesh):
    x = torch.randn(2, 12, 64)
    for sparse in (False, True):
        for heads, plan, message in (
            (3, PLAN, "ranks that divides num_heads, 3"),
            (4, {"q_b_proj": ColwiseParallel()}, "split both or neither"),
        ):
            with tileops.use_backend("reference"), pytest.raises(ValueError, match=message):
                parallelize_module(make(sparse, heads), mesh, plan)(x)


@torch.no_grad()
def check_a_patched_model(mesh):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 96}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.25}
    tokens, options = torch.randint(3, 96, (2, 12)), {"max_new_tokens": 2, "output_logits": True}
    for family, op, more in (
        ("deepseek_v3", "mla_decode", {}),
        ("deepseek_v32", "sparse_mla", INDEXER),
    ):
        stock = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **sizes, **SIZES, **more)
        )
        model = patch(deepcopy(stock), strict=True)
        parallelize_module(model.model.layers[0].self_attn, mesh, PLAN)
        with tileops.use_backend("reference"), record_calls() as calls:
            found, expected = (
                torch.stack(each.generate(tokens, **options, return_dict_in_generate=True).logits)
                for each in (model, stock)
            )
        assert_near(found, expected.double(), family, 1e-4)
        assert op in {call.op for call in calls}
