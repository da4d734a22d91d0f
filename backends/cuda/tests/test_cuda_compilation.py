"""Every kernel compiles, within its card's shared memory and to the instructions it is meant to."""

import os
import re
from dataclasses import replace

import pytest
import torch

import tileops
from tileops_core.cases import Inputs
from tileops_core.costs import costs
from tileops_core.routing import decline_reason, describe_call
from tileops_core.specs import SPECS
from tileops_core.specs.latent.inputs import decode
from tileops_core.specs.subquadratic.inputs import recurrent
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.kernels import AMPERE, EVERY
from tileops_cuda.matmul.streaming import WARPS

pytestmark = pytest.mark.compile

# Processors, shared memory and capability. An RTX 4090 has the least memory of any card.
CARDS = {"sm_80": (108, 99 << 10, (8, 0)), "sm_90a": (132, 227 << 10, (9, 0))}
ADA = (128, 99 << 10, (8, 9))
DENSE = ("gemm", "joined_gemm", "gated_gemm", "low_rank_gemm", "low_rank_gemm_backward")
DENSE += ("linear_cross_entropy",)
MATRIX_OPS = ("gemm", "grouped", "conv2d", "attention", "mla_decode", "sparse_mla", "index_scores")
# These widen their narrow operands in registers; the others copy asynchronously.
THROUGH_REGISTERS = ("tiled_index_scores",)
# The only portable kernels that take up Hopper's products.
SCANS = ("chunked_scan", "chunked_scan_backward")
# In these, products overlap between warpgroups and not within one.
ONE_PRODUCT_AT_A_TIME = (
    "hopper_latent_attention",
    "hopper_index_scores",
    "hopper_sparse_mla_backward",
    "hopper_gemm_fp8",
    "hopper_gemm_int4",
    "hopper_gemm_sparse24",
)
PORTABLE = [(op, recipe.name) for op, recipes in AMPERE.items() for recipe in recipes]
HOPPER = [(op, r.name) for op, recipes in EVERY.items() for r in recipes if r not in AMPERE[op]]
STREAMING = [(op, name) for op, name in HOPPER if name.startswith("streaming")]
FEW_HEADS = [(op, name) for op, name in HOPPER if name == "hopper_few_latent_heads"]


def make_kernel(op, name, target):
    (recipe,) = (found for found in EVERY[op] if found.name == name)
    return RecipeKernel(op, recipe, lambda device: target)


def first_accepted_call(kernel, op):
    spec = SPECS[op]
    for case in spec.cases():
        if case.kind in ("basic", "ragged") and not case.hardware:
            arguments = case.arguments(Inputs(torch.bfloat16, torch.device("cpu")))
            call = describe_call(spec, *spec.split(arguments))
            # With few rows for each expert, `moe` takes the portable products.
            few_rows = op == "moe" and arguments["ids"].numel() <= 16 * len(arguments["w_down"])
            if decline_reason(kernel, spec, call) is None and not few_rows:
                return call
    pytest.fail(f"no case of {op} reaches {kernel.name}")


def compile_default(op, name, target, call=None):
    kernel = make_kernel(op, name, target)
    call = call or first_accepted_call(kernel, op)
    kernel.launcher(call, kernel.configs(call)[0])
    assert target.binaries
    return target.binaries


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(("op", "name"), PORTABLE)
def test_portable_kernel_keeps_to_ampere_instructions(
    op, name, arch, compiling_target, disassemble, note_compilation
):
    card = CARDS[arch]
    if (name, arch) == ("tiled_gemm_fp8", "sm_80"):
        card, arch = ADA, "sm_89"
    note_compilation("cuda-sm80" if arch == "sm_80" else "cuda", arch, op)
    code = "".join(map(disassemble, compile_default(op, name, compiling_target(*card))))
    assert f"code for {arch}" in code
    assert "UTMA" not in code and ("HGMMA" in code) == (arch == "sm_90a" and name in SCANS)
    if op.startswith(MATRIX_OPS) or op in DENSE:
        assert ("QMMA" if arch == "sm_89" else "HMMA") in code
        load = "LDG" if name in THROUGH_REGISTERS else "LDGSTS"
        assert re.search(rf"{load}\.\S*128", code), "tiles do not load in whole vectors"


# An A100, an RTX 3090 and 4090, a B200, and an RTX 5090.
OTHER_CARDS = {
    "sm_80": (108, 163 << 10, (8, 0)),
    "sm_86": (82, 99 << 10, (8, 6)),
    "sm_89": ADA,
    "sm_100": (148, 227 << 10, (10, 0)),
    "sm_120": (170, 99 << 10, (12, 0)),
}
SPREAD = [
    ("gemm", "tiled_gemm", "sm_86"),
    ("gemm_int4", "mma_gemm_int4", "sm_89"),
    ("rms_norm", AMPERE["rms_norm"][0].name, "sm_100"),
    ("gemm", "tiled_gemm", "sm_100"),
    ("gemm_fp8", "tiled_gemm_fp8", "sm_120"),
    ("attention", "flash_attention", "sm_120"),
]
EVERYWHERE = [(op, name, arch) for op, name in PORTABLE for arch in OTHER_CARDS]


def largest_accepted_call(kernel, op):
    """A workload's, since large calls get the tiles that need the most shared memory."""
    spec = SPECS[op]
    for cost in sorted(costs(spec), key=lambda cost: -cost.roofline.flops):
        given = {n: x.to("meta") if torch.is_tensor(x) else x for n, x in cost.arguments.items()}
        call = describe_call(spec, *spec.split(given))
        if decline_reason(kernel, spec, call) is None:
            return call
    return first_accepted_call(kernel, op)


@pytest.mark.parametrize(
    ("op", "name", "arch"), EVERYWHERE if os.environ.get("TILEOPS_EVERY_ARCH") else SPREAD
)
def test_a_default_compiles_and_fits_on_other_cards(
    op, name, arch, compiling_target, disassemble, note_compilation
):
    target = compiling_target(*OTHER_CARDS[arch])
    if name == "tiled_gemm_fp8" and target.fp8_operands() is None:
        pytest.skip("the card has no FP8")
    note_compilation("cuda", arch, op)
    call = largest_accepted_call(make_kernel(op, name, target), op)
    code = "".join(map(disassemble, compile_default(op, name, target, call)))
    assert f"code for {arch}" in code
    assert not re.search(r"\b(LDG|STG)\S*\.256", code), "rows are aligned to only 16 bytes"


def test_a_card_without_fp8_says_so(compiling_target):
    kernel = make_kernel("gemm_fp8", "tiled_gemm_fp8", compiling_target(*ADA))
    call = first_accepted_call(kernel, "gemm_fp8")
    kernel = make_kernel("gemm_fp8", "tiled_gemm_fp8", compiling_target(*CARDS["sm_80"]))
    assert "FP8 tensor cores" in kernel.decline(call)


@pytest.mark.parametrize(("op", "name"), STREAMING)
def test_a_streaming_product_keeps_its_loads_in_flight(op, name, compiling_target, disassemble):
    target = compiling_target(*CARDS["sm_90a"])
    kernel = make_kernel(op, name, target)
    call = first_accepted_call(kernel, op)
    for config in kernel.configs(call):
        kernel.launcher(call, config)
        code = disassemble(target.binaries[-1])
        assert not re.search(r"\b(STL|LDL)\b", code)
        assert code.index("ACQBULK") < code.index("LDG"), "a load passes the launch before"
        weights = re.compile(r"LDG\.E\.NA\S*\.128")
        count = config["depth"] // (16 * WARPS[config["depth"]])
        assert len(weights.findall(code)) == count
        assert len(weights.findall(code.partition("HMMA")[0])) > count // 2


@pytest.mark.parametrize(("op", "name"), FEW_HEADS)
def test_few_latent_heads_copy_whole_keys(op, name, compiling_target, disassemble):
    (code,) = map(disassemble, compile_default(op, name, compiling_target(*CARDS["sm_90a"])))
    assert "UTMALDG.5D" in code and "HMMA" in code and "HGMMA" not in code


@pytest.mark.parametrize(("op", "name"), [x for x in HOPPER if x not in STREAMING + FEW_HEADS])
def test_hopper_kernel_overlaps_its_products(
    op, name, compiling_target, disassemble, note_compilation
):
    note_compilation("cuda", "sm_90a", op)
    code = "".join(map(disassemble, compile_default(op, name, compiling_target(*CARDS["sm_90a"]))))
    gathers = "mla" in op or "mixed" in name  # Small pages, row by row, which TMA cannot.
    assert ("LDGSTS" if gathers else "UTMALDG") in code
    # Small tiles have registers to spare, and the sparse backward has no producer.
    assert "USETMAXREG" in code or op in (*DENSE, "sparse_mla_backward") or "team" in name
    # Where ptxas cannot prove an overlap safe, it quietly waits after every WGMMA.
    assert code.count("GMMA") > code.count("WARPGROUP.DEPBAR")
    if name not in ONE_PRODUCT_AT_A_TIME:
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code


@pytest.mark.parametrize(
    ("heads", "options"),
    [(2, {"channels": True}), (64, {"lengths": (60, 40), "normalize_qk": True})],
)
def test_hoppers_delta_rule_never_waits_between_products(
    heads, options, compiling_target, disassemble
):
    op, target = "gated_delta_rule", compiling_target(*CARDS["sm_90a"])
    sizes = (1, 100, heads, 128)
    given = recurrent(*sizes, delta=True, **options)(Inputs(torch.bfloat16, torch.device("cpu")))
    call = describe_call(SPECS[op], *SPECS[op].split(given))
    (binary,) = compile_default(op, "hopper_delta_rule", target, call)
    assert 0 < disassemble(binary).count("WARPGROUP.DEPBAR") <= 4


@pytest.mark.parametrize(
    ("op", "weights"),
    [("gemm", ["b"]), ("joined_gemm", ["b0", "b1", "b2"]), ("gated_gemm", ["gate", "up"])],
)
def test_hoppers_large_tiles_fit_their_registers(op, weights, compiling_target, disassemble):
    square = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")
    call = describe_call(SPECS[op], *SPECS[op].split(dict.fromkeys(["a", *weights], square)))
    (binary,) = compile_default(op, f"hopper_{op}", compiling_target(*CARDS["sm_90a"]), call)
    code = disassemble(binary)
    assert "USETMAXREG" in code and not re.search(r"\b(STL|LDL)\b", code)


def backward_call(length, heads, dim=128, v_dim=128, batch=1, **options):
    def tensor(heads, dim):
        return torch.empty(batch, length, heads, dim, dtype=torch.bfloat16, device="meta")

    out, lse = tensor(heads[0], v_dim), torch.empty(batch, heads[0], length, device="meta")
    qkv = {"q": tensor(heads[0], dim), "k": tensor(heads[1], dim), "v": tensor(heads[1], v_dim)}
    spec = SPECS["attention_backward"]
    return describe_call(spec, *spec.split({**qkv, "grad": out, "out": out, "lse": lse, **options}))


@pytest.mark.parametrize(
    ("dim", "v_dim", "softcap"), [(128, 128, 30.0), (192, 128, None), (256, 256, None)]
)
def test_hopper_backward_fits_its_registers(dim, v_dim, softcap, compiling_target, disassemble):
    call = backward_call(256, (2, 1), dim, v_dim, softcap=softcap)
    binaries = compile_default(
        "attention_backward", "hopper_attention_backward", compiling_target(*CARDS["sm_90a"]), call
    )
    code = "".join(map(disassemble, binaries))
    assert not re.search(r"\b(STL|LDL)\b", code)
    assert code.count("GMMA") > 4 * code.count("WARPGROUP.DEPBAR")


def test_hopper_backward_keeps_an_order_when_asked(compiling_target, disassemble):
    target = compiling_target(*CARDS["sm_90a"])
    kernel = make_kernel("attention_backward", "hopper_attention_backward", target)
    narrow, wide = (
        replace(backward_call(3000, (4, 1), dim, dim), deterministic=True) for dim in (128, 256)
    )
    assert "order that varies" in kernel.decline(wide)
    assert [config["parts"] for config in kernel.configs(narrow)] == [1]
    (binary,) = compile_default("attention_backward", kernel.name, target, narrow)
    code = disassemble(binary)
    assert "LDG.E.STRONG.GPU" in code and not re.search(r"\b(STL|LDL)\b", code)


@pytest.mark.parametrize(
    ("batch", "length", "heads", "shared"),
    [
        *((1, length, (4, 1), True) for length in (3000, 15000, 16384, 20000)),
        (1, 1024, (64, 1), True),
        (1, 131072, (2, 1), False),
        (4, 4096, (32, 8), False),
        (1, 128, (2, 1), False),
    ],
)
def test_hopper_backward_shares_only_few_long_tiles(batch, length, heads, shared, compiling_target):
    kernel = make_kernel(
        "attention_backward", "hopper_attention_backward", compiling_target(*CARDS["sm_90a"])
    )
    default = kernel.configs(backward_call(length, heads, batch=batch, causal=True))[0]
    assert (default["parts"] > 1) == shared


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("attention", "flash_attention"),
        ("attention", "flash_decode"),
        ("attention", "mixed_attention"),
        ("attention_backward", "flash_attention_backward"),
    ],
)
def test_the_widest_heads_fit_the_smallest_card(op, name, compiling_target, disassemble):
    q = torch.empty(1, 8, 8, 256, dtype=torch.bfloat16)
    arguments = {"q": q, "k": q[:, :, :1], "v": q[:, :, :1], "grad": q, "out": q}
    spec = SPECS[op]
    call = describe_call(spec, *spec.split({**arguments, "lse": torch.empty(1, 8, 8)}))
    (binary,) = compile_default(op, name, compiling_target(*CARDS["sm_80"]), call)
    assert re.search(r"LDGSTS\.\S*128", disassemble(binary)), "tiles do not load asynchronously"


@pytest.mark.parametrize(("page", "by_tma"), [(128, True), (48, False)])
def test_hopper_mla_streams_only_whole_blocks(page, by_tma, compiling_target, disassemble):
    spec = SPECS["mla_decode"]
    arguments = decode(1, [100], 128, page)(Inputs(torch.bfloat16, torch.device("cpu")))
    call = describe_call(spec, *spec.split(arguments))
    (binary,) = compile_default(
        "mla_decode", "hopper_latent_attention", compiling_target(*CARDS["sm_90a"]), call
    )
    assert ("UTMALDG" in disassemble(binary)) == by_tma


def test_too_much_shared_memory_is_refused_before_a_launch(compiling_target):
    kernel = make_kernel("gemm", "tiled_gemm", compiling_target(*CARDS["sm_80"]))
    call = first_accepted_call(kernel, "gemm")
    with pytest.raises(tileops.UnsupportedError, match=r"needs \d+ bytes of shared memory"):
        kernel.launcher(call, {**kernel.configs(call)[0], "stages": 8})
