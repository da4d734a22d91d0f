"""The suite's one rule for how far a result may be from the exact one."""

import torch
from torch import Tensor

FACTOR = 2
# float32 sums in another order, and a GPU's exp and rsqrt, differ by several units.
_WIDE_ROUNDINGS = 32
# In fewer elements than this, plain PyTorch's error can be near 0 by luck.
_FEW = 64


def assert_close(
    label: str, actual: Tensor, exact: Tensor, plain: Tensor, working: torch.dtype
) -> None:
    """Require `|actual - exact| <= FACTOR * |plain - exact| + rounding * |exact|`.

    It must hold for the largest magnitudes, which finds one wrong element, and for the root mean
    squares, which finds a small error in many. Infinities must match, and NaN never does.
    Integers and FP8 codes must be equal.

    Args:
        exact: the float64 result.
        plain: plain PyTorch's result in the `working` dtype, that of the inputs.
    """
    __tracebackhide__ = True
    assert actual.shape == exact.shape, f"{label} has shape {actual.shape}, not {exact.shape}"
    if actual.numel() == 0:
        return
    if not actual.is_floating_point() or actual.element_size() == 1:
        error = _distance(actual, exact.double())
        assert not error.any(), f"{label} must be exact; {_locate(error, 0, actual, exact)}"
        return
    rounding = _rounding(actual.dtype)
    if actual.numel() < _FEW:
        rounding = FACTOR * max(rounding, _rounding(working))
    error = _distance(actual, exact)
    magnitude = exact.abs().where(exact.isfinite(), 0)
    norms = [_norms(x) for x in (error, _distance(plain, exact), magnitude)]
    for name, (found, usual, size) in zip(
        ("largest", "RMS"), torch.stack(norms, 1).tolist(), strict=True
    ):
        assert usual < torch.inf, f"{label}: a faulty case, on which plain PyTorch is not finite"
        allowed = FACTOR * usual + rounding * size
        if not found <= allowed:
            raise AssertionError(
                f"{label}: the {name} error is {found:.3g}, and {allowed:.3g} is allowed (plain "
                f"PyTorch's is {usual:.3g}); {_locate(error, allowed, actual, exact)}"
            )


def is_close(actual: Tensor, exact: Tensor, plain: Tensor, working: torch.dtype) -> bool:
    try:
        assert_close("", actual, exact, plain, working)
    except AssertionError:
        return False
    return True


def _rounding(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (0.5 if dtype.itemsize <= 2 else _WIDE_ROUNDINGS)


def _distance(tensor: Tensor, exact: Tensor) -> Tensor:
    wide = tensor.double()
    return (wide - exact).abs().where(wide != exact, 0).nan_to_num(torch.inf, torch.inf)


def _norms(magnitudes: Tensor) -> Tensor:
    return torch.stack([magnitudes.max(), magnitudes.square().mean().sqrt()])


def _locate(error: Tensor, allowed: float, actual: Tensor, exact: Tensor) -> str:
    worst = tuple(int(i) for i in torch.unravel_index(error.argmax().cpu(), error.shape))
    wrong = (error > allowed).nonzero()
    box = ", ".join(f"{int(along.min())}..{int(along.max())}" for along in wrong.unbind(1))
    return (
        f"{len(wrong)} of {list(error.shape)} are further off, within [{box}]; at {list(worst)} "
        f"got {float(actual[worst]):.6g} for {float(exact[worst]):.6g}"
    )
