"""Hopper's dense products take their tiles' shapes at run time: few programs, and all are right."""

import pytest
import torch

from tileops_core.cases import Inputs
from tileops_core.plan import Plan
from tileops_core.routing import Route, decline_reason, describe_call
from tileops_core.specs import SPECS
from tileops_core.specs.int4.inputs import product as int4_product
from tileops_core.specs.matmul.gemm_fp8_cases import _sizes as fp8_product
from tileops_core.specs.model_shapes import MODELS
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.int4.team import TEAMS, TeamGemmInt4
from tileops_cuda.kernels import EVERY
from tileops_cuda.matmul.tiles import Choice
from tileops_cuda.target import HOPPER, CudaTarget, target_of

H100 = CudaTarget(132, 227 << 10, HOPPER)
WIDTHS = sorted({pair for model in MODELS.values() for pair in model.values()})
ROWS = [1, 2, 9, 16, 17, 32, 33, *range(40, 700, 53), *range(700, 9000, 911), 65536]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def dense(m, n, k):
    return {"a": empty(m, k), "b": empty(n, k)}


def fp8(m, n, k):
    blocks, codes = -(-k // 128), torch.float8_e4m3fn
    scales = {"a_scale": (m, blocks), "b_scale": (-(-n // 128), blocks)}
    operands = {"a": empty(m, k, dtype=codes), "b": empty(n, k, dtype=codes)}
    return operands | {name: empty(*shape, dtype=torch.float32) for name, shape in scales.items()}


def served(op, arguments, target=H100):
    """The kernel that takes the call, and the call."""
    spec = SPECS[op]
    call = describe_call(spec, *spec.split(arguments))
    kernels = (RecipeKernel(op, recipe, lambda device: target) for recipe in EVERY[op])
    return next(k for k in kernels if decline_reason(k, spec, call) is None), call


@pytest.mark.parametrize(
    ("op", "make", "for_one", "for_all"), [("gemm", dense, 5, 9), ("gemm_fp8", fp8, 4, 4)]
)
def test_a_sweep_of_rows_compiles_few_programs(op, make, for_one, for_all):
    """The bounds are those of docs/kernels.md: for one weight, and for all models' together."""
    everyones = set()
    for n, k in WIDTHS:
        programs = set()
        for m in ROWS:
            kernel, call = served(op, make(m, n, k))
            programs.update(kernel.steps(call, kernel.configs(call)[0]).programs)
        assert len(programs) <= for_one
        everyones |= programs
    assert len(everyones) <= for_all


def test_one_calls_configurations_have_every_program():
    """So `tileops tune` leaves nothing to compile at another number of rows."""
    for m in (40, 1100, 8192):
        kernel, call = served("gemm", dense(m, 4096, 4096))
        steps = (kernel.steps(call, config) for config in kernel.configs(call))
        assert len({program for some in steps for program in some.programs}) == 3


@pytest.mark.parametrize(
    ("m", "n", "k"), [(640, 4096, 4096), (2048, 1280, 8192), (384, 6144, 4096), (1100, 4096, 14336)]
)
def test_the_tiles_fill_their_last_wave(m, n, k):
    kernel, call = served("gemm", dense(m, n, k))
    choice = Choice(**kernel.configs(call)[0])
    items = -(-m // choice.block_m) * -(-n // choice.block_n) * choice.slices
    covered = -(-items // H100.processors) * H100.processors * choice.block_m * choice.block_n
    assert m * n * choice.slices / covered > 0.9


def every_choice(recipe):
    if isinstance(recipe, TeamGemmInt4):
        yield from (config for team in TEAMS.values() for config in recipe.choices(team))
        return
    for build in recipe.builds():
        for tall in (64, 128) if build.consumers == 2 else (192,):
            for swapped in build.swaps:
                for index, wide in enumerate(build.widths):
                    block_m, block_n = (wide, tall) if swapped else (tall, wide)
                    splits = recipe.may_split() and not build.halves and index % 3 == 1
                    yield build.choice(block_m, block_n, swapped, 1 + splits)._asdict()


def forms(make, m, n, k):
    a, b, up = make.randn(m, k), make.randn(n, k) / k**0.5, make.randn(n, k) / k**0.5
    plain, turned = {"a": a, "b": b}, {"b": b.T.contiguous(), "trans_b": False}
    both_turned = {"a": a.T.contiguous(), "trans_a": True, **turned}
    addends = {"bias": make.randn(n), "residual": make.randn(m, n), "activation": "silu"}
    wide = {"residual": make.randn(m, n, dtype=torch.float32)}
    return {
        "nt": ("gemm", plain),
        "nn": ("gemm", plain | turned),
        "tn": ("gemm", both_turned),
        "epilogue": ("gemm", plain | addends),
        "float32": ("gemm", both_turned | wide),
        "gated": ("gated_gemm", {"a": a, "gate": b, "up": up, "activation": "silu"}),
        "joined": ("joined_gemm", {"a": a, "b0": b, "b1": up[:16], "b2": up[8:]}),
        "fp8": ("gemm_fp8", fp8_product(m, n, k + 8)(make)),
        "fp8_rows": ("gemm_fp8", fp8_product(m, n, k + 8, "rows", "rows")(make)),
        "int4": ("gemm_int4", int4_product(m, n, k)(make)),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1000, 2120, 584), (200, 1096, 2120), (40, 24, 392)], ids=str)
@pytest.mark.parametrize("form", forms(Inputs(torch.bfloat16, torch.device("cpu")), 8, 24, 8))
def test_every_tile_is_right(form, sizes):
    device = torch.device("cuda")
    if (target := target_of(device)).capability != HOPPER:
        pytest.skip("needs sm_90")
    op, arguments = forms(Inputs(torch.bfloat16, device), *sizes)[form]
    spec, (kernel, call) = SPECS[op], served(op, arguments, target)
    wide = {n: x.double() if is_float(x) else x for n, x in arguments.items()}
    expected = spec.reference(**spec.named(*spec.split(wide)))
    tensors = spec.split(arguments)[0]
    for config in every_choice(kernel._for(call)):
        outputs = Plan(spec, Route(call, "cuda", kernel, {}), config).run(tensors)
        for out, right in zip(outputs, expected, strict=True):
            assert ((out - right).abs() / (right.abs() + right.std())).max() < 0.02, config
            out.fill_(torch.nan)  # The next call gets this memory.


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()
