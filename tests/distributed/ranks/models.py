"""A patched transformers model under `fully_shard`, on two ranks."""

from copy import deepcopy

import peft
import torch
from common import assert_near, chunk, launches
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

from tileops.integrations.transformers import patch

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


def train_both(mesh, lora, own_head=False):
    """Compares with the stock model in float32, on the whole batch. Gives the ops that ran."""
    config = AutoConfig.for_model("llama", **SIZES, **HEADS, initializer_range=0.125)
    stock = AutoModelForCausalLM.from_config(config).bfloat16().float()
    if lora:
        adapter = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        stock = peft.get_peft_model(stock, adapter)
    model, tokens = patch(deepcopy(stock), fused_loss=True).train(), torch.randint(96, (4, 16))
    expected = stock(tokens, labels=tokens).loss
    expected.backward()
    names = ["LlamaDecoderLayer"]  # As FSDP's users choose the blocks.
    blocks = [each for each in model.modules() if type(each).__name__ in names]
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*blocks, *[model.lm_head] * own_head, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    assert len(blocks) == 2
    for _ in range(2):  # The second step finds its weights freed, and gathered again.
        model.zero_grad()
        with launches() as seen:
            loss = model(chunk(mesh, 0)(tokens), labels=chunk(mesh, 0)(tokens)).loss
            loss.backward()
    mean = loss.detach() / mesh.size()
    torch.distributed.all_reduce(mean)
    assert_near(mean, expected, "loss", 0.005)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, name, 0.05)
    return {op for op, *_ in seen}


def check_training(mesh):
    assert train_both(mesh, False) >= {"joined_gemm", "gated_mlp", "linear_cross_entropy"}


def check_lora(mesh):
    assert train_both(mesh, True) >= {"low_rank_gemm", "linear_cross_entropy"}


def check_a_head_that_gathers_its_own_weight(mesh):
    ops = train_both(mesh, False, own_head=True)
    assert "cross_entropy" in ops and "linear_cross_entropy" not in ops
