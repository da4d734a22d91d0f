"""What TileOPs cannot serve runs on the model's own code, warns once, and is reported."""

import copy
import pickle
import warnings
from contextlib import contextmanager
from itertools import count

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as every_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForImageTextToText,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import tileops
from benchmarks.architectures import tiny
from tileops import UnsupportedError
from tileops.backend import INTERFACE_VERSION, Backend
from tileops.integrations.transformers import patch, report
from tileops_core.plan import record_calls
from tileops_core.reference import ReferenceKernel
from tileops_core.registry import registry
from tileops_core.specs import SPECS

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
LEFT_PADDED = torch.tensor([[1] * 14, [0] * 3 + [1] * 11, [0] * 9 + [1] * 5])
BIAS = torch.randn(3, 1, 14, 14, generator=torch.Generator().manual_seed(0))
NAMES = count()


@contextmanager
def leaves(model, reason):
    """Inside it, the model must warn of that reason once, and afterwards report it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(each.message) for each in caught if reason in str(each.message)]
    assert messages and len(messages) == len(set(messages))
    assert any(reason in why for why in report(model).left.values())


def seeded(model, tokens, **inputs):
    torch.manual_seed(0)
    return model(tokens, **inputs).logits


@pytest.mark.parametrize("previous", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("changes", "inputs", "reason"),
    [
        ({"head_dim": 540}, {"attention_mask": LEFT_PADDED}, "head size"),
        ({"head_dim": 576}, {}, "head size"),
        ({"attention_dropout": 0.5}, {"attention_mask": LEFT_PADDED}, "dropout"),
        ({"attention_dropout": 0.5}, {}, "dropout"),
        ({}, {"attention_mask": BIAS.clone().requires_grad_()}, "bias that needs a gradient"),
        ({}, {"output_attentions": True}, "output_attentions"),
    ],
    ids=lambda x: x if isinstance(x, str) else ",".join(x),
)
def test_attention(tiny_model, tokens, changes, inputs, reason, previous):
    model = tiny_model("mistral", **changes).train()
    model.set_attn_implementation(previous)
    expected = seeded(copy.deepcopy(model), tokens, **inputs)
    with pytest.raises(UnsupportedError, match=reason):
        patch(copy.deepcopy(model), strict=True)(tokens, **inputs)
    with leaves(model, reason):
        patch(model)
        for _ in range(2):
            assert_close(seeded(model, tokens, **inputs), expected, **CLOSE)
    assert "attention" not in report(model).replaced


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_knows_its_way_back(tiny_model, tokens, clone):
    def model():
        return tiny_model("llama", attention_dropout=0.5).train()

    # With this padding, eager attention's logits are not SDPA's.
    expected = seeded(model(), tokens, attention_mask=LEFT_PADDED)
    actual = seeded(clone(patch(model())), tokens, attention_mask=LEFT_PADDED)
    assert_close(actual, expected, **CLOSE)
    with pytest.raises(UnsupportedError, match="dropout"):
        clone(patch(model(), strict=True))(tokens)


def test_the_weights_of_eager_attention_are_returned(tiny_model, tokens):
    expected = tiny_model("llama")(tokens, output_attentions=True).attentions
    actual = patch(tiny_model("llama"))(tokens, output_attentions=True).attentions
    assert len(actual) == 2
    assert_close(actual, expected, **CLOSE)


def test_someone_elses_attention_function_is_kept(tiny_model, tokens, monkeypatch):
    def doubled(*args, **kwargs):
        return 2 * sdpa_attention_forward(*args, **kwargs)[0], None

    monkeypatch.setitem(AttentionInterface._global_mapping, "doubled", doubled)
    model = tiny_model("llama")
    model.set_attn_implementation("doubled")
    expected = model(tokens).logits
    with leaves(model, "'doubled'"):
        assert_close(patch(model)(tokens).logits, expected, **CLOSE)


@torch.no_grad()
def test_the_image_blocks_of_gemma_3(tokens):
    config = tiny.tiny_config("gemma3", mm_tokens_per_image=4)
    model = tiny.tiny_model(config, AutoModelForImageTextToText)
    tokens = (tokens + 8).index_fill(1, torch.arange(2, 6), config.image_token_id)
    inputs = {"token_type_ids": (tokens == config.image_token_id).long()}
    inputs["pixel_values"] = torch.randn(3, 3, 32, 32)
    expected = model(tokens, **inputs).logits
    assert_close(patch(model)(tokens, **inputs).logits, expected, **CLOSE)
    assert not any("Gemma3Attention" in why for why in report(model).left.values())


@torch.no_grad()
def test_the_tower_of_pixtral():
    model = tiny.tiny_model(tiny.tiny_config("pixtral"), AutoModel)
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32), "image_sizes": [(32, 32), (16, 24)]}
    expected = model(**inputs).last_hidden_state
    assert_close(patch(model)(**inputs).last_hidden_state, expected, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_dtype_that_kernels_lack(tiny_model, tokens, family):
    model = tiny_model(family)
    expected = model(tokens, attention_mask=LEFT_PADDED).logits
    with tileops.use_backend("interpreter"), torch.no_grad(), leaves(model, "not torch.float32"):
        patch(model)
        for _ in range(2):
            assert_close(model(tokens, attention_mask=LEFT_PADDED).logits, expected, **CLOSE)


def backend_without(missing):
    name = f"partial-{next(NAMES)}"
    kernels = {op: [ReferenceKernel(spec, "some")] for op, spec in SPECS.items() if not missing(op)}
    options = {"interface_version": INTERFACE_VERSION, "device_type": "cpu", "auto": False}
    registry().add(Backend(name=name, kernels=kernels, **options))
    return tileops.use_backend(name)


@pytest.mark.parametrize(
    ("missing", "reason"),
    [
        (lambda op: op.startswith("moe"), "no moe_route kernel"),
        (lambda op: op.endswith("backward"), "no attention_backward kernel"),
    ],
)
def test_ops_that_a_backend_lacks(tiny_model, tokens, missing, reason):
    def gradients(model):
        return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    model = tiny_model("mixtral")
    expected = gradients(model)
    with backend_without(missing), record_calls() as calls, leaves(model, reason):
        assert_close(gradients(patch(model)), expected, **CLOSE)
    assert "gemm" in {served.op for served in calls}


def add_a_bias(module, args, kwargs):
    mask = kwargs["attention_mask"].to(BIAS.device)
    return args, {**kwargs, "attention_mask": BIAS.to(mask.dtype) + mask[:, :, :, :14]}


@pytest.mark.parametrize(
    "compute",
    [
        lambda mask: mask + BIAS,
        lambda mask: BIAS + mask,
        lambda mask: torch.where(mask < 0, mask, BIAS),
        lambda mask: mask.clamp(min=-2).expand(*mask.size()),
        lambda mask: mask.__setitem__((..., 0), -1) or mask,
    ],
)
def test_code_that_computes_with_the_mask(tiny_model, tokens, compute):
    def hook(module, args, kwargs):
        return args, kwargs | {"attention_mask": compute(kwargs["attention_mask"])}

    model = tiny_model("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    expected = model(tokens, attention_mask=LEFT_PADDED).logits
    found = patch(model, strict=True)(tokens, attention_mask=LEFT_PADDED).logits
    assert_close(found, expected, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("biased", [False, True])
def test_it_compiles_as_one_graph(tiny_model, tokens, biased):
    torch.compiler.reset()
    model = tiny_model("llama", num_hidden_layers=1)
    if biased:
        model.model.layers[0].self_attn.register_forward_pre_hook(add_a_bias, with_kwargs=True)
    with torch.no_grad(), backend_without(lambda op: op == "rms_norm" or "attention" in op):
        expected = model(tokens, attention_mask=LEFT_PADDED).logits
        with leaves(model, "declines attention"), record_calls() as calls:
            compiled = torch.compile(patch(model), fullgraph=True, backend="aot_eager")
            assert_close(compiled(tokens, attention_mask=LEFT_PADDED).logits, expected, **CLOSE)
    assert "no rms_norm kernel" in report(model).left["model.norm"]
    assert {served.op for served in calls} >= {"joined_gemm", "rope_qk", "gated_gemm", "gemm"}


def test_it_compiles_inside_a_checkpoint(tiny_model):
    """There the compiler allows no side effect, such as a note for the report."""
    torch.compiler.reset()
    model, x = tiny_model("llama"), torch.randn(5, 64, requires_grad=True)
    mlp = model.model.layers[0].mlp
    expected = torch.autograd.grad(mlp(x).sum(), x)
    patch(model)
    run = torch.compile(
        lambda x: checkpoint(mlp, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    lacking = backend_without(lambda op: op.startswith("gated_activation"))
    with lacking, leaves(model, "no gated_activation"):
        assert_close(torch.autograd.grad(run(x).sum(), x), expected, **CLOSE)


def test_a_bad_value_is_not_hidden(tiny_model, tokens, monkeypatch):
    monkeypatch.setenv("TILEOPS_CHECK", "1")
    bounds = torch.tensor([0, 9, 5, 14])
    with pytest.raises(ValueError, match="cu_seqlens"):
        patch(tiny_model("llama"))(tokens[:1], cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)


class Halved(torch.Tensor):
    """Stands for a quantised weight, which only `F.linear` knows how to read."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].as_subclass(torch.Tensor) / 2, *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def negate(module, inputs, out):
    return -out if "SiLU" in type(module).__name__ else None


def negate_gradient(module, grads, *_):
    return (-grads[0],) if "SiLU" in type(module).__name__ else None


def change(model, how, monkeypatch):
    """Gives a hook's handle, if there is one to remove."""
    mlp = model.model.layers[0].mlp
    gated = getattr(mlp, "experts", mlp)
    match how:
        case "hook":
            return gated.act_fn.register_forward_hook(negate)
        case "backward hook":
            return gated.act_fn.register_full_backward_hook(negate_gradient)
        case "global hook":
            return every_module.register_module_forward_hook(negate)
        case "activation":
            gated.act_fn = nn.Tanh()
        case "activation's forward":
            gated.act_fn.forward = torch.tanh
        case "class's forward":
            monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: x.tanh())
            monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: x.sin())
        case "subclass":
            weight = model.lm_head.weight.detach().as_subclass(Halved)
            model.lm_head.weight = nn.Parameter(weight, requires_grad=False)
    return None


@pytest.mark.parametrize(
    ("family", "how", "reason"),
    [
        *(
            (family, how, "hooks")
            for family in ("llama", "mixtral")
            for how in ("hook", "backward hook", "global hook")
        ),
        ("mixtral", "activation", "Tanh"),
        ("llama", "activation", "Tanh"),
        ("llama", "activation's forward", "forward has been replaced"),
        ("llama", "class's forward", "forward has been replaced"),
        ("llama", "subclass", "Halved"),
    ],
)
def test_a_later_change_is_not_bypassed(tiny_model, tokens, monkeypatch, family, how, reason):
    def outcome(model):
        logits = model(tokens).logits
        return logits, torch.autograd.grad(logits.square().mean(), model.model.embed_tokens.weight)

    def changed(model):
        handle = change(model, how, monkeypatch)
        try:
            return outcome(model)
        finally:
            if handle:
                handle.remove()

    model = patch(tiny_model(family))
    before = outcome(model)
    expected = changed(tiny_model(family))
    assert not torch.allclose(before[1][0], expected[1][0], **CLOSE)
    with leaves(model, reason):
        assert_close(changed(model), expected, **CLOSE)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_float32_adapter_in_a_bfloat16_model(tiny_model, tokens, order):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    def llama():
        return tiny_model("llama", torch.bfloat16, num_hidden_layers=1)

    with torch.no_grad():
        eager, exact = (m(tokens).logits for m in (adapted(llama()), adapted(llama()).float()))
        model = patch(adapted(llama())) if order == "before" else adapted(patch(llama()))
        with tileops.use_backend("interpreter"), record_calls() as calls:
            actual = model(tokens).logits
    assert (actual - exact).norm() <= 2 * (eager - exact).norm()
    counts = [
        sum(n for call, n in calls.items() if call.op == op) for op in ("gemm", "low_rank_gemm")
    ]
    assert counts == ([6, 2] if order == "before" else [8, 0])
    assert sum("lora_" in name for name in report(model).left) == (0 if order == "before" else 4)


def test_a_float32_router_in_a_bfloat16_model(tokens):
    config = tiny.tiny_config("hunyuan_v1_moe", all_experts=True, num_experts=4, moe_topk=4)
    exact, model = tiny.tiny_model(config), tiny.tiny_model(config).bfloat16()
    for layer in model.model.layers:
        layer.mlp.gate.float()
    with torch.no_grad():
        expected, eager = exact(tokens).logits, model(tokens).logits
        with tileops.use_backend("interpreter"), leaves(model, "not torch.float32"):
            actual = patch(model)(tokens).logits
    assert (actual - expected).norm() <= 2 * (eager - expected).norm()


@torch.no_grad()
def test_prefix_tuning_with_left_padding(tiny_model, tokens):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    inputs = {"input_ids": tokens, "attention_mask": LEFT_PADDED}
    expected = model(**inputs).logits, model.generate(**inputs, max_new_tokens=3)
    patch(model, strict=True)
    actual = model(**inputs).logits, model.generate(**inputs, max_new_tokens=3)
    assert_close(actual, expected, **CLOSE)
