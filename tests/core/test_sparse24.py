"""`Sparse24Weight`, and `gemm_sparse24` as a user calls it."""

from itertools import product

import pytest
import torch

import tileops
from tileops.functional import gemm_sparse24
from tileops.ops import GemmSparse24Op
from tileops.quant import Sparse24Weight


def pruned(n, k, dtype=torch.float32):
    groups = torch.randn(n, k // 4, 4, generator=torch.Generator().manual_seed(n))
    return (groups * (groups.argsort(2) < 2)).flatten(1).to(dtype)


@pytest.mark.parametrize("shape", [(1, 4), (17, 52), (32, 128), (40, 388), (0, 8), (8, 0)])
def test_a_matrix_survives_compression(shape):
    dense = pruned(*shape, torch.bfloat16)
    weight = Sparse24Weight.from_dense(dense)
    assert (weight.shape, weight.dtype, weight.device) == (dense.shape, dense.dtype, dense.device)
    assert torch.equal(weight.to_dense(), dense)
    assert torch.equal(Sparse24Weight.from_dense(dense.T.contiguous().T).to_dense(), dense)


@pytest.mark.parametrize("mask", [mask for mask in product((0, 1), repeat=4) if sum(mask) <= 2])
def test_every_group_gets_two_ascending_places(mask):
    dense = torch.tensor([mask]) * torch.tensor([1.0, -2.0, 3.0, 4.0])
    weight = Sparse24Weight.from_dense(dense)
    assert torch.equal(weight.to_dense(), dense)
    word = int(weight._positions[0, 0])
    assert word & 3 < word >> 2 & 3  # The tensor cores define no other order.


def test_positions_lie_where_the_tensor_cores_read_them():
    # By the PTX manual, lane 4r + c holds columns 16c.. of row r, and above them those of r + 8.
    dense = torch.zeros(32, 128)
    dense[16 + 8 + 3, [64 + 32 + 5, 64 + 32 + 7]] = 1
    words = Sparse24Weight.from_dense(dense)._positions.view(torch.int32)
    expected = torch.full((2, 64), 0x44444444, dtype=torch.int32)
    expected[1, 32 + 4 * 3 + 2] = 0x44D44444
    assert torch.equal(words, expected)


@pytest.mark.parametrize("third", [1.0, torch.nan])
def test_a_matrix_that_is_not_pruned_is_refused_at_its_first_fault(third):
    dense = pruned(20, 32)
    dense[7, 12:16] = torch.tensor([1.0, 0.0, 2.0, third])
    dense[9, :4] = 1
    with pytest.raises(ValueError, match=r"2:4.*w\[7, 12:16\] has 3; 2 of its 160 groups"):
        Sparse24Weight.from_dense(dense)


@pytest.mark.parametrize(
    ("w", "error", "message"),
    [
        ([[1.0, 0, 0, 0]], TypeError, "w must be a torch.Tensor, got list"),
        (torch.zeros(4, 8, dtype=torch.int8), TypeError, "w must have dtype"),
        (torch.zeros(8), ValueError, r"w must be \[N, K\]"),
        (torch.zeros(4, 6), ValueError, "multiple of 4"),
        (torch.zeros(4, 8).to_sparse(), TypeError, "w must be a dense tensor"),
    ],
)
def test_other_bad_matrices_are_refused(w, error, message):
    with pytest.raises(error, match=message):
        Sparse24Weight.from_dense(w)


def test_bad_calls_name_their_cause():
    a, dense = torch.ones(3, 8), pruned(5, 8)
    weight = Sparse24Weight.from_dense(dense)
    with pytest.raises(TypeError, match=r"Sparse24Weight\.from_dense"):
        gemm_sparse24(a, dense)
    with pytest.raises(ValueError, match=r"a must be \[\.\.\., M, 8\].*got \[3, 4\]"):
        gemm_sparse24(a[:, :4], weight)
    with pytest.raises(TypeError, match="weight must have a's dtype"):
        gemm_sparse24(a.half(), weight)
    with pytest.raises(ValueError, match=r"bias must have shape \[5\]"):
        gemm_sparse24(a, weight, torch.ones(4))
    with pytest.raises(ValueError, match="one device"):
        gemm_sparse24(a, weight.to("meta"))
    with pytest.raises(TypeError, match="needs a device"):
        weight.to(torch.float16)


def test_the_product_is_the_dense_one_and_has_no_backward():
    a, dense, bias = torch.randn(2, 3, 52, requires_grad=True), pruned(17, 52), torch.randn(17)
    out = gemm_sparse24(a, Sparse24Weight.from_dense(torch.nn.Parameter(dense)), bias)
    torch.testing.assert_close(out, torch.nn.functional.linear(a, dense, bias))
    with pytest.raises(tileops.UnsupportedError, match="gemm_sparse24"):
        out.sum().backward()


def test_autocast_lowers_the_weight():
    a, dense = torch.randn(3, 16), pruned(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(gemm_sparse24(a, Sparse24Weight.from_dense(dense)), a @ dense.T)


def test_it_compiles_as_one_graph():
    compiled = torch.compile(gemm_sparse24, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, n, k in ((3, 24, 64), (9, 24, 64), (9, 40, 260)):
        a, dense = torch.randn(m, k), pruned(n, k)
        torch.testing.assert_close(compiled(a, Sparse24Weight.from_dense(dense)), a @ dense.T)


def test_the_op_counts_dense_operations_and_compressed_bytes():
    m, n, k = 3, 32, 128
    a, weight = torch.ones(m, k).half(), Sparse24Weight.from_dense(pruned(n, k, torch.float16))
    op = GemmSparse24Op()
    op(a, weight)
    assert op.eval_roofline() == (2 * m * n * k, 2 * (m * k + m * n) + 2 * n * k * 9 // 16)
    with tileops.use_backend("interpreter"):
        assert tileops.explain(op, a, weight).kernel == "tiled_gemm_sparse24"
