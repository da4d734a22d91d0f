"""`FP8Linear` and `Int4Linear`, against weights that the tests decode themselves."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from tileops.integrations.transformers import patch, report
from tileops.layers import FP8Linear, Int4Linear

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


@pytest.mark.parametrize("kind", ["fp8", "gptq", "shuffled gptq", "awq"])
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
    assert ops() == ({"quantize_fp8", "gemm_fp8"} if kind == "fp8" else {"gemm_int4"})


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


def test_int4_passes_gradients_and_fp8_refuses():
    (layer, dense), x = from_checkpoint("gptq"), torch.randn(4, K, requires_grad=True)
    grad = torch.randn(4, N)
    assert_close(torch.autograd.grad(layer(x), [x, layer.bias], grad), (grad @ dense, grad.sum(0)))
    with pytest.raises(NotImplementedError, match="fp8"):
        from_checkpoint("fp8")[0](x).backward(grad)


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
    assert not found.left and f"210 gemm_{'fp8' if kind is FP8Linear else 'int4'}" in str(found)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=7)[0])


def later_version():
    state = Int4Linear(K, N).state_dict()
    Int4Linear(K, N).load_state_dict(state | {"layout": torch.empty(99, N, K, GROUP, 0)})


CODES = torch.zeros(N, K, dtype=FP8)
DENSE, WIDER = nn.Linear(K, N).state_dict(), Int4Linear(2 * K, N).state_dict()
BAD_CALLS = [
    (lambda: FP8Linear.from_checkpoint(CODES, torch.ones(N, 1)), ValueError, r"shape \[2, 2\]"),
    (lambda: FP8Linear.from_checkpoint(CODES.half(), torch.ones(2, 2)), TypeError, "float8_e4m3fn"),
    (lambda: FP8Linear(K, N).load_state_dict(DENSE, strict=False), TypeError, "then quantise"),
    (lambda: FP8Linear(K, N)(torch.ones(2, K // 2)), ValueError, "must end in 256"),
    (lambda: FP8Linear.from_linear(nn.ReLU()), TypeError, "torch.nn.Linear, got ReLU"),
    (lambda: Int4Linear(K, N, group_size=24), ValueError, "group_size"),
    (lambda: Int4Linear(K, N).load_state_dict(WIDER), RuntimeError, "size mismatch"),
    (later_version, ValueError, "version"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_a_bad_call_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
