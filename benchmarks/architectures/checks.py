"""Run one architecture as stock, patched and loaded by name, and compare the results."""

import copy
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tileops
from tileops import functional
from tileops.integrations.transformers import patch
from tileops.integrations.transformers._fallback import LEFT
from tileops.integrations.transformers._report import findings
from tileops_core.plan import record_calls

from .tiny import VOCABULARY, check_size, tiny_config, tiny_model

SAME = "same"
_LENGTH = 12
_PADDING = (0, 3, 7)
_NEW_TOKENS = 3
# Of a result's norm. Float32 differs only in the order of its sums.
_FLOAT32_ERROR = 2e-4
# In 16 bits, the error may be this many times stock's own, which is taken to be at least this.
_TIMES_STOCK, _LEAST_ERROR = 4, 1e-3


def _batch(model: Any, side: str | None) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(3)
    tokens = torch.randint(8, VOCABULARY, (len(_PADDING), _LENGTH), generator=generator)
    if side is None:
        return {"input_ids": tokens.to(model.device)}
    mask = (torch.arange(_LENGTH) >= torch.tensor(_PADDING)[:, None]).long()
    mask = mask if side == "left" else mask.flip(1)
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}


def _logits(side: str | None) -> Callable[[Any], Tensor]:
    """At every position: a loss may count the padded ones."""
    return torch.no_grad()(lambda model: model(**_batch(model, side)).logits)


def _generate(model: Any) -> Tensor:
    """Each step's logits. The tokens are fixed, so that a near tie cannot part two runs."""
    found = model.generate(
        **_batch(model, "left"),
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda row, tokens: [8 + row + len(tokens)],
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(found.logits)


def _train(model: Any) -> Tensor:
    """Every gradient, from a right-padded batch, with whatever dropout the model has."""
    batch = _batch(model, "right")
    # Padding counts while it is within every window. Past that a query has no key, and eager
    # attention passes a gradient through scores on which its result does not depend.
    counted = F.pad(batch["attention_mask"], (3, 0), value=1)[:, :_LENGTH].bool()
    torch.manual_seed(2)
    try:
        logits = model.train()(**batch, use_cache=False).logits[:, -_LENGTH:]
        targets = batch["input_ids"].roll(-1, 1).flatten() % logits.shape[-1]
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        losses[counted.flatten()].sum().backward()
        weights = model.parameters()
        return torch.cat(
            [(w * 0 if w.grad is None else w.grad).detach().flatten() for w in weights]
        )
    finally:
        model.eval().zero_grad()


CHECKS = {
    "plain": _logits(None),
    "left": _logits("left"),
    "right": _logits("right"),
    "generate": _generate,
    "train": _train,
}


def compare(model_type: str, backend: str, device: str) -> dict[str, Any]:
    """The row of the result file. Kernels get float16, and `reference` float32."""
    dtype = torch.float32 if backend == "reference" else torch.float16
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            config = tiny_config(model_type, all_experts=dtype is not torch.float32)
            check_size(config)
            exact = tiny_model(config).to(device)
        except Exception as error:
            return {"not_built": _one_line(error)}
        stock, spare = (copy.deepcopy(exact).to(dtype) for _ in range(2))
        expected, stock_fails = _stock_results(exact, stock)
        row: dict[str, Any] = {"stock_fails": stock_fails}
        makers = {
            "patched": lambda: patch(spare),
            "by_name": lambda: tiny_model(config, attn_implementation="tileops").to(device, dtype),
        }
        for way, make in makers.items():
            with tileops.use_backend(backend):
                row[way] = _run(make, stock, expected)
    return row


def _stock_results(exact: Any, stock: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """For each check that stock can run: its result in float32, and the error that is allowed."""
    expected, failures = {}, {}
    for name, check in CHECKS.items():
        try:
            result, allowed = check(stock), _FLOAT32_ERROR
            if not result.isfinite().all() or not result.any():
                raise ValueError("its result is all zeros, or not finite")
            if stock.dtype is not torch.float32:
                rounded, result = result, check(exact)
                allowed = _TIMES_STOCK * max(_error(rounded, result), _LEAST_ERROR)
            expected[name] = result, allowed
        except Exception as error:
            failures[name] = _one_line(error)
    return expected, failures


def _run(make: Callable[[], Any], stock: Any, expected: dict[str, Any]) -> dict[str, Any]:
    try:
        model = make()
    except Exception as error:
        return {"checks": dict.fromkeys(expected, f"crashes: {_one_line(error)}")}
    outcomes: dict[str, str] = {}
    ops: Counter[str] = Counter()
    left: list[str] = []
    for name, (result, allowed) in expected.items():
        try:
            with record_calls() as calls:
                found = _error(CHECKS[name](model), result)
            outcomes[name] = SAME if found <= allowed else f"differs by {found:.2g}"
        except Exception as error:
            outcomes[name] = f"crashes: {_one_line(error)}"
        for served, count in calls.items():
            if served.op in functional.__all__:
                ops[served.op] += count
        if name != "train":  # Dropout would hide why the other calls were left.
            left = _attention_left(model)
    row = {"checks": outcomes, "calls": dict(sorted(ops.items())), "attention_left": left}
    if "plain" in expected:
        row["packing"] = _packing(model, stock, expected["plain"][1])
    return row


@torch.no_grad()
def _packing(model: Any, stock: Any, allowed: float) -> str:
    """What becomes of two sequences in a row. Stock lets the second see the first."""
    tokens, cut = _batch(stock, None)["input_ids"][:1], 5
    positions = torch.tensor([[*range(cut), *range(_LENGTH - cut)]], device=tokens.device)
    try:
        parts = zip(tokens.tensor_split([cut], 1), positions.tensor_split([cut], 1), strict=True)
        apart = torch.cat([stock(ids, position_ids=at).logits for ids, at in parts], 1)
        together = stock(tokens, position_ids=positions).logits
    except Exception:
        return "not taken"
    try:
        found = model(tokens, position_ids=positions).logits
    except tileops.UnsupportedError:
        return "refused"
    except Exception as error:
        return f"crashes: {_one_line(error)}"
    if found.shape == apart.shape and _error(found, apart) <= allowed:
        return "apart"
    if _error(found, together) <= allowed:
        return "as stock"
    # Some models number the positions themselves, whatever they are given.
    numbers_itself = torch.equal(together, stock(tokens).logits)
    others = torch.cat([tokens[:, :cut].flip(1), tokens[:, cut:]], 1)
    again = model(others, position_ids=positions).logits
    unseen = _error(again[:, cut:], found[:, cut:]) <= _FLOAT32_ERROR
    return "apart" if numbers_itself and unseen else "differs"


def _attention_left(model: Any) -> list[str]:
    attentions = (f for f in findings(model) if f.op in ("attention", "sparse_mla"))
    reasons = (f.reason or vars(f.module).get(LEFT) for f in attentions)
    return [reason for reason in dict.fromkeys(reasons) if reason]


def _error(found: Tensor, exact: Tensor) -> float:
    if found.shape != exact.shape:
        raise ValueError(f"its shape is {list(found.shape)}, and stock's {list(exact.shape)}")
    exact = exact.double()
    return float((found.double() - exact).norm() / exact.norm())


def _one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 160, placeholder=" ...")
