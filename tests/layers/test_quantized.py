"""`FP8Linear` and `Int4Linear`, against weights that the tests decode themselves."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tileops
from tileops.functional import gemm_sparse24
from tileops.integrations.transformers import patch, report
from tileops.layers import FP8Linear, Int4Linear, MoE
from tileops.quant import MXFP4Weight, Sparse24Weight
from tileops_core.plan import record_calls
from tileops_core.specs.experts import gradients

K, N, GROUP = 256, 192, 128
FP8 = torch.float8_e4m3fn


def packed(nibbles, dim):
    """Eight neighbours along `dim` in each int32, the first in the low bits."""
    words = nibbles.movedim(dim, -1).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)
    return words.sum(-1).int().movedim(-1, dim).contiguous()


def from_checkpoint(kind):
    """A layer, and the dense weight that its checkpoint stands for."""
    bias = torch.randn(N).bfloat16().float()
    if kind == "fp8":
        codes, scales = (64 * torch.randn(N, K)).to(FP8), (0.5 + torch.rand(2, 2)) / 1024
        dense = codes.float() * scales.kron(torch.ones(128, 128))[:N]
        return FP8Linear.from_checkpoint(codes, scales, bias), dense
    if kind == "fp8 rows":
        codes, scales = (64 * torch.randn(N, K)).to(FP8), (0.5 + torch.rand(N, 1)) / 1024
        layer = FP8Linear.from_checkpoint(codes, scales, bias, per_channel=True)
        return layer, codes.float() * scales
    codes, zeros = torch.randint(16, (K, N)), torch.randint(1, 16, (K // GROUP, N))
    scales = ((0.5 + torch.rand(K // GROUP, N)) / 64).half()
    groups = (torch.randperm(K) if kind == "shuffled gptq" else torch.arange(K)) // GROUP
    dense = ((codes - zeros[groups]) * scales[groups].float()).T
    if kind == "awq":
        columns = torch.arange(N).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = packed(codes[:, columns], 1), packed(zeros[:, columns], 1), scales
        return Int4Linear.from_awq(*tensors, bias), dense
    tensors = packed(codes, 0), packed(zeros - 1, 1), scales, groups.int()
    return Int4Linear.from_gptq(*tensors, bias, version=1), dense


def distance(actual, expected):
    return (actual.float().cpu() - expected).norm() / expected.norm()


@pytest.mark.parametrize("kind", ["fp8", "fp8 rows", "gptq", "shuffled gptq", "awq"])
def test_a_checkpoint_on_kernels(on_kernels, kind):
    device, ops = on_kernels
    layer, dense = from_checkpoint(kind)
    # Values that e4m3 holds exactly under a scale of 1 / 128, so that only the result is rounded.
    x = (128 * torch.randn(2, 5, K)).clamp(-448, 448).to(FP8).float() / 128
    x[..., ::128] = 3.5
    expected = F.linear(x, dense, layer.bias)
    actual = layer.to(device, torch.bfloat16)(x.to(device, torch.bfloat16))
    assert actual.dtype == torch.bfloat16 and actual.shape == expected.shape
    assert distance(actual, expected) < 2**-7
    assert ops() == ({"quantize_fp8", "gemm_fp8"} if "fp8" in kind else {"gemm_int4"})


# e4m3 errs by 2.7% in each factor, and 16 steps over a uniform range by 1 / 15.
@pytest.mark.parametrize(("kind", "error"), [(FP8Linear, 0.045), (Int4Linear, 0.08)])
def test_from_a_linear_layer(kind, error):
    linear, x = nn.Linear(200, 136), torch.randn(3, 5, 200)
    layer = kind.from_linear(linear)
    assert error / 2 < distance(layer(x), linear(x)) < error
    assert layer.bias.data_ptr() != linear.bias.data_ptr()
    assert_close(layer(x[0, 0]), layer(x)[0, 0])
    assert layer(x[:0]).shape == (0, 5, 136)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", ["fp8", "awq", "shuffled gptq"])
def test_state_dicts_round_trip(kind, assign):
    layer, x = from_checkpoint(kind)[0], torch.randn(4, K)
    state = load(save(nn.Sequential(layer).state_dict()))
    others = [type(layer)(K, N, device="meta" if assign else None)]
    if kind != "fp8":
        others += [Int4Linear(K, N, group_size=32), from_checkpoint("shuffled gptq")[0]]
    for other in others:
        nn.Sequential(other).load_state_dict(state, assign=assign)
        assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize("by_shape", [False, True])
def test_a_state_dict_filtered_by_a_new_layers_keys_is_whole(by_shape):
    (layer, dense), new = from_checkpoint("shuffled gptq"), Int4Linear(K, N)
    wanted = new.state_dict()
    kept = {name: t for name, t in layer.state_dict().items() if name in wanted}
    new.load_state_dict(
        {n: t for n, t in kept.items() if not by_shape or t.shape == wanted[n].shape}
    )
    assert torch.equal(new.weight.dequantize(torch.float32), dense)


def test_a_released_state_dict_filtered_likewise_is_whole():
    saved = torch.load(Path(__file__).parents[1] / "stored/v1/layers/int4_linear_act_order.pt")
    new = Int4Linear(*saved["args"], dtype=torch.bfloat16)
    new.load_state_dict({n: t for n, t in saved["state_dict"].items() if n in new.state_dict()})
    assert_close(new(saved["input"]), saved["output"])


def test_a_lost_order_is_a_missing_key():
    state = from_checkpoint("shuffled gptq")[0].state_dict()
    del state["order"]
    with pytest.raises(RuntimeError, match=r'Missing key.*"order"'):
        Int4Linear(K, N).load_state_dict(state)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("direction", [list, reversed])
def test_a_state_dict_may_come_a_tensor_at_a_time(direction, assign):
    layer, dense = from_checkpoint("shuffled gptq")
    new = Int4Linear(K, N, device="meta" if assign else None)
    for name, tensor in direction(layer.state_dict().items()):
        new.load_state_dict({name: tensor}, strict=False, assign=assign)
    assert torch.equal(new.weight.dequantize(torch.float32), dense)


def test_columns_in_order_cost_the_kernel_nothing():
    new = from_checkpoint("shuffled gptq")[0]
    new.load_state_dict(from_checkpoint("awq")[0].state_dict())
    assert new.order is None


@pytest.mark.parametrize("kind", ["awq", "shuffled gptq"])
def test_an_int4_layer_exports(kind):
    layer, x = from_checkpoint(kind)[0], torch.randn(4, K)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


E8M0 = [torch.uint8, torch.float8_e8m0fnu]


@pytest.mark.parametrize("way", ["from_checkpoint", "copy", "assign"])
@pytest.mark.parametrize("dtype", E8M0)
def test_e8m0_scales_are_powers_of_two(dtype, way):
    stored = torch.tensor([[120, 127], [0, 255]], dtype=torch.uint8).view(dtype)
    state = {"weight": torch.ones(N, K).to(FP8), "weight_scale_inv": stored}
    if way == "from_checkpoint":
        layer = FP8Linear.from_checkpoint(**state)
    else:
        layer = FP8Linear(K, N, bias=False)
        layer.load_state_dict(state, assign=way == "assign")
    expected = torch.tensor([[2.0**-7, 1], [2.0**-127, torch.nan]])
    assert_close(layer.weight_scale_inv, expected, rtol=0, atol=0, equal_nan=True)
    assert_close(layer(torch.ones(1, K))[0, :128], torch.full((128,), 129.0))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", E8M0)
def test_experts_take_e8m0_scales(dtype, assign):
    layer, x = MoE(128, 128, 2, 1, num_shared_experts=1).quantize_fp8_(), torch.randn(3, 128)
    state = layer.state_dict()
    for name in (name for name in state if name.endswith("_scale_inv")):
        exponents = torch.randint(-13, -10, state[name].shape)
        state[name].copy_(2.0**exponents)
        state[name] = (exponents + 127).to(torch.uint8).view(dtype)
    new = MoE(128, 128, 2, 1, num_shared_experts=1, fp8=True)
    new.load_state_dict(state, assign=assign)
    assert torch.equal(new(x), layer(x))


def test_pow2_scale_rounds_the_inputs_scales():
    identity, x = torch.eye(128).to(FP8), torch.full((1, 128), 1.1)
    layer = FP8Linear.from_checkpoint(identity, torch.ones(1, 1), pow2_scale=True)
    assert layer(x).unique().tolist() == [1.125]  # 1.1 · 256 rounds to the code 288.
    scales = FP8Linear.from_linear(nn.Linear(K, N), pow2_scale=True).weight_scale_inv
    assert (scales.frexp().mantissa == 0.5).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", [FP8Linear, Int4Linear, Sparse24Weight])
def test_a_weight_that_is_not_finite_shows_in_the_result(on_kernels, kind, value):
    device, ops = on_kernels
    linear = nn.Linear(K, N, device=device, dtype=torch.bfloat16).requires_grad_(False)
    linear.weight[:, ::2] = 0
    linear.weight[3, 5] = value
    x = torch.ones(10, K, device=device, dtype=torch.bfloat16)
    if kind is Sparse24Weight:
        out = gemm_sparse24(x, kind.from_dense(linear.weight))
    else:
        out = kind.from_linear(linear)(x)
    assert ops() and not out[:, 3].isfinite().any() and out[:, 128:].isfinite().all()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", [FP8Linear, Int4Linear])
def test_on_the_meta_device(kind, autocast):
    x = torch.empty(2, 5, K, device="meta")
    with torch.autocast("cpu", enabled=autocast):
        out, expected = (layer(K, N, device="meta")(x) for layer in (kind, nn.Linear))
    assert (out.shape, out.dtype, out.device) == (expected.shape, expected.dtype, expected.device)


@pytest.mark.parametrize("kind", ["fp8", "shuffled gptq"])
def test_reset_parameters_gives_a_new_layer(kind):
    layer = from_checkpoint(kind)[0].to("meta").to_empty(device="cpu")
    for tensor in layer.state_dict().values():
        tensor.fill_(3)
    layer.reset_parameters()
    assert_close(layer.state_dict(), type(layer)(K, N).state_dict(), check_dtype=False)


@pytest.mark.parametrize("kind", ["fp8", "shuffled gptq"])
def test_a_cast_changes_only_the_bias(kind):
    layer = from_checkpoint(kind)[0]
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    nn.Sequential(layer).half().to(torch.bfloat16).type(torch.float64)
    assert layer.bias.dtype == torch.float64
    assert_close(dict(layer.named_buffers()), before, rtol=0, atol=0)
    moved = dict(layer.to("meta", torch.float16).named_buffers())
    assert all(moved[name].is_meta and moved[name].dtype == before[name].dtype for name in before)


@pytest.mark.parametrize("kind", ["fp8", "shuffled gptq"])
def test_it_compiles_as_one_graph(kind):
    layer = from_checkpoint(kind)[0]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(2, 5, K), torch.randn(3, 9, K)):
        assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["gptq", "fp8", "fp8 rows"])
def test_gradients_are_a_dense_layers(kind, compiled):
    (layer, dense), x = from_checkpoint(kind), torch.randn(4, K, requires_grad=True)
    grad = torch.randn(4, N)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_close(torch.autograd.grad(run(x), [x, layer.bias], grad), (grad @ dense, grad.sum(0)))
    assert_close(layer.dequantize(), dense)


@pytest.mark.parametrize(("n", "k"), [(1, 8), (130, 100), (100, 300)])
def test_fp8_blocks_at_the_edges_are_dequantised(n, k):
    codes, scales = torch.randn(n, k).to(FP8), torch.rand(-(-n // 128), -(-k // 128))
    expected = codes.float() * scales.kron(torch.ones(128, 128))[:n, :k]
    assert torch.equal(FP8Linear.from_checkpoint(codes, scales).dequantize(), expected)


def test_a_backward_pass_keeps_its_forward_passs_backend():
    (layer, dense), x = from_checkpoint("fp8"), torch.randn(4, K).bfloat16().requires_grad_()
    with tileops.use_backend("interpreter"):
        out = layer(x)
    with record_calls() as calls:
        out.sum().backward()
    assert [(call.op, call.backend) for call in calls] == [("gemm", "interpreter")]
    assert distance(x.grad, dense.sum(0).expand(4, K)) < 2**-7


def fp8_experts(device="cpu", dtype=torch.float32):
    """Five experts, and plain PyTorch for their dequantised weights."""
    experts = MoE(128, 128, 5, 2, device=device, dtype=dtype).quantize_fp8_().experts.cpu()
    first, second = (
        getattr(experts, name).float()
        * getattr(experts, f"{name}_scale_inv").kron(torch.ones(1, 128, 128))
        for name in ("gate_up_proj", "down_proj")
    )

    def dense(x, ids, weights):
        gate, up = torch.einsum("th,tjih->tji", x, first[ids]).chunk(2, -1)
        return torch.einsum("tji,tjhi,tj->th", F.silu(gate) * up, second[ids], weights * (ids >= 0))

    return experts, dense


def expert_gradients(run, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    x, grad = torch.randn(2, 6, 128).bfloat16().to(device, dtype)
    ids = torch.tensor([[0, 1], [4, 2], [3, -1], [4, 0], [2, 2], [1, 3]], device=device)
    leaves = x.requires_grad_(), torch.rand(6, 2).to(device).requires_grad_()
    return torch.autograd.grad(run(leaves[0], ids, leaves[1]), leaves, grad)


@pytest.mark.parametrize("at_a_time", [2, 5])
def test_fp8_experts_pass_on_dense_experts_gradients(on_kernels, monkeypatch, at_a_time):
    monkeypatch.setattr(gradients, "_MOST_EXPANDED", at_a_time * 3 * 128 * 128)
    device, ops = on_kernels
    experts, dense = fp8_experts(device, torch.bfloat16)
    found = expert_gradients(experts.to(device), device, torch.bfloat16)
    assert all(distance(*pair) < 2**-6 for pair in zip(found, expert_gradients(dense), strict=True))
    assert ops() >= {"moe", "grouped_gemm"}


def test_fp8_experts_train_in_one_graph():
    experts, dense = fp8_experts()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_close(expert_gradients(compiled), expert_gradients(dense))


def test_mxfp4_codes_and_scales():
    values = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values += [-value for value in values]
    blocks = torch.arange(256, dtype=torch.uint8).view(2, 4, 2, 16)
    scales = torch.tensor([127, 0, 254, 255, 130, 1, 120, 127] * 2, dtype=torch.uint8).view(2, 4, 2)
    powers = [torch.nan if b == 255 else 2.0 ** (b - 127) for b in scales.flatten().tolist()]
    expected = [values[b >> shift & 15] * powers[b // 16] for b in range(256) for shift in (0, 4)]
    expected = torch.tensor(expected, dtype=torch.float64).view(2, 4, 64)
    weight, exactly = MXFP4Weight.from_checkpoint(blocks, scales), {"rtol": 0, "atol": 0}
    assert weight.shape == expected.shape and expected[0, 0, 46] == 6 * 2.0**-127
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        assert_close(weight.dequantize(dtype), expected.to(dtype), equal_nan=True, **exactly)


def test_mxfp4_is_read_as_transformers_reads_gpt_oss():
    blocks = torch.randint(256, (2, 8, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 140, (2, 8, 3), dtype=torch.uint8)
    dense = MXFP4Weight.from_checkpoint(blocks, scales).dequantize()
    assert torch.equal(dense, convert_moe_packed_tensors(blocks, scales).mT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [FP8Linear, Int4Linear])
def test_a_quantised_smollm2_still_answers(missing_toolchain, kind):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        missing_toolchain(f"cannot load {name}: {error}")
    for path, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.set_submodule(path, kind.from_linear(module))
    found = report(patch(model))
    assert not found.left
    assert f"210 gemm_{'fp8' if kind is FP8Linear else 'int4'}" in str(found)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=7)[0])


def load_changed(**tensors):
    Int4Linear(K, N).load_state_dict(Int4Linear(K, N).state_dict() | tensors)


CODES, BYTES = torch.zeros(N, K, dtype=FP8), torch.zeros(4, 2, 16, dtype=torch.uint8)
DENSE, WIDER = nn.Linear(K, N).state_dict(), Int4Linear(2 * K, N).state_dict()
BAD_CALLS = [
    (lambda: FP8Linear.from_checkpoint(CODES, torch.ones(N, 1)), ValueError, r"shape \[2, 2\]"),
    (lambda: FP8Linear.from_checkpoint(CODES.half(), torch.ones(2, 2)), TypeError, "float8_e4m3fn"),
    (lambda: FP8Linear(K, N).load_state_dict(DENSE, strict=False), TypeError, "then quantise"),
    (lambda: FP8Linear(K, N)(torch.ones(2, K // 2)), ValueError, "must end in 256"),
    (lambda: FP8Linear.from_linear(nn.ReLU()), TypeError, "torch.nn.Linear, got ReLU"),
    (lambda: Int4Linear.from_linear(FP8Linear(K, N)), TypeError, "quantised already"),
    (lambda: MXFP4Weight.from_checkpoint(BYTES[0], BYTES[0]), ValueError, "K / 32, 16"),
    (lambda: MXFP4Weight.from_checkpoint(BYTES, BYTES[0]), ValueError, "one for each 16 bytes"),
    (lambda: MXFP4Weight.from_checkpoint(BYTES, torch.ones(4, 2)), TypeError, "scales must have"),
    (lambda: Int4Linear(K, N, group_size=24), ValueError, "group_size"),
    (lambda: Int4Linear(K, N).load_state_dict(WIDER), RuntimeError, "size mismatch"),
    (lambda: load_changed(layout=torch.empty(99, N, K, GROUP, 0)), ValueError, "version"),
    (lambda: load_changed(order=torch.zeros(K).int()), ValueError, "each of 0..255 once"),
    (lambda: load_changed(scales=torch.ones(2, N)), TypeError, "scales must have dtype"),
    (lambda: FP8Linear.from_checkpoint(CODES, torch.ones(2, 2).int()), TypeError, "e8m0"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
