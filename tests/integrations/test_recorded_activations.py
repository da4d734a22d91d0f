"""Kernels match float64 on a trained model's activations, as closely as plain PyTorch does."""

import runpy
from pathlib import Path

import pytest
import torch

import tileops
from tileops import functional

RECORDING = Path(__file__).parents[2] / "build" / "smollm2_activations.pt"
BACKENDS = [
    ("interpreter", "cpu"),
    pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
    pytest.param("cuda-sm80", "cuda", marks=pytest.mark.gpu),
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(missing_toolchain):
    if not RECORDING.exists():
        try:
            runpy.run_path(str(Path(__file__).with_name("record_activations.py")))["record"](
                RECORDING
            )
        except OSError as error:
            missing_toolchain(f"cannot download SmolLM2: {error}")
    return torch.load(RECORDING)


def plain_gemm(a, b):
    return a @ b.T


def plain_rms_norm(x, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


def plain_attention(q, k, v, scale, causal):
    """Scores in at least float32, since rounding real ones to bfloat16 would allow too much."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.to(wide), k.to(wide)) * scale
    future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
    weights = scores.masked_fill(future & causal, -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(v.dtype), v)


def worst_row_error(actual, expected):
    """Relative to each row's size, so that one token's outliers cannot excuse another's errors."""
    error = ((actual - expected).abs().amax(-1) / expected.abs().amax(-1)).max()
    return error.clamp_min(torch.finfo(actual.dtype).eps / 2)  # One rounding, however lucky.


def moved(arguments, to):
    return {name: x.to(to) if torch.is_tensor(x) else x for name, x in arguments.items()}


def few_rows(op, arguments, rows):
    """A decode-sized call: the last queries, or the first rows, which hold the outliers."""
    name = next(iter(arguments))
    kept = slice(-rows, None) if op == "attention" else slice(rows)
    return {**arguments, name: arguments[name][:, kept]}


def test_the_recording_has_outliers(recorded):
    assert max(call["x"].abs().max() for call in recorded["rms_norm"].values()) > 10_000
    assert max(call["a"].abs().max() for call in recorded["gemm"].values()) > 1_000
    assert RECORDING.stat().st_size < 12 << 20


@pytest.mark.parametrize("rows", [None, 13, 1])
@pytest.mark.parametrize(
    ("op", "plain", "options"),
    [
        pytest.param("attention", plain_attention, {"causal": True}, id="attention"),
        pytest.param("gemm", plain_gemm, {}, id="gemm"),
        pytest.param("rms_norm", plain_rms_norm, {}, id="rms_norm"),
    ],
)
@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_matches_float64(recorded, backend, device, op, plain, options, rows):
    calls = list(recorded[op].items())
    for name, call in calls[-2:] if backend == "interpreter" else calls:
        arguments = {**(call if rows is None else few_rows(op, call, rows)), **options}
        expected = plain(**moved(arguments, torch.float64))
        with tileops.use_backend(backend):
            actual = getattr(functional, op)(**moved(arguments, device)).cpu()
        error, usual = (worst_row_error(out, expected) for out in (actual, plain(**arguments)))
        assert error <= 2 * usual, f"{name}: error {error:.4f}, and PyTorch's is {usual:.4f}"
