import pytest
import torch

from tileops_conformance.tolerance import assert_close


def check(actual, exact, working=torch.bfloat16):
    assert_close("out", actual, exact, exact.to(actual.dtype), working)


def test_a_small_error_everywhere_fails_beside_one_large_value():
    exact = torch.randn(100_000, dtype=torch.float64)
    exact[0] = 100
    check(exact.bfloat16(), exact)
    with pytest.raises(AssertionError, match="RMS"):
        check((exact + 0.02).bfloat16(), exact)


def test_one_wrong_element_is_located():
    exact = torch.randn(300, 300, dtype=torch.float64)
    actual = exact.bfloat16()
    actual[7, 9] += 0.1
    with pytest.raises(AssertionError, match=r"largest .* within \[7..7, 9..9\]"):
        check(actual, exact)


@pytest.mark.parametrize(
    ("actual", "exact"),
    [
        (torch.nan, 1.0),
        (-1e30, -torch.inf),
        (torch.inf, -torch.inf),
        (-torch.inf, 0.0),
        (1e-9, 0.0),
    ],
)
def test_special_values_must_match(actual, exact):
    with pytest.raises(AssertionError, match="error is"):
        check(torch.tensor(actual), torch.tensor(exact, dtype=torch.float64))


def test_plain_pytorchs_luck_on_a_few_elements_is_not_demanded():
    exact = torch.ones(3, dtype=torch.float64)
    check(exact.float() + 2**-9, exact)
    with pytest.raises(AssertionError):
        check(exact.float() + 2**-9, exact, working=torch.float32)


def test_integers_must_be_equal():
    exact = torch.arange(2**24, 2**24 + 100, dtype=torch.int32)
    check(exact.clone(), exact)
    with pytest.raises(AssertionError, match=r"must be exact; 1 of .* within \[7..7\]"):
        check(exact + (torch.arange(100) == 7), exact)
