"""A patched model's first call has all of its programs compiled side by side."""

import json

import pytest

pytestmark = [pytest.mark.compile, pytest.mark.slow]

FORECAST = """
import json, sys, torch
from transformers import AutoConfig
from tileops.integrations.transformers import _twin, patch
from tileops.serving._models import RANDOM_MODELS
from tileops_core.compiling.listing import programs_of, rehearsal
from tileops_core.compiling.queue import QUEUE, Need

def interrupt(*_):
    raise KeyboardInterrupt

QUEUE._feed, QUEUE.wait = lambda: None, interrupt
config = AutoConfig.for_model(**RANDOM_MODELS["llama-3.2-1b"] | {"num_hidden_layers": 3})
model = patch(_twin.twin_of(config, torch.bfloat16), fused_loss=True)
model.generation_config.eos_token_id = None
state, missed = torch.get_rng_state(), {}

def generate(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:2, :9] = 0
    model.eval().generate(mask, attention_mask=mask, max_new_tokens=3)

def train(batch, length):
    tokens = torch.ones(batch, length, dtype=torch.long)
    model.train()(tokens, labels=tokens).loss.backward()

def check(job, shape, need):
    with rehearsal() as calls:
        job(*shape)
    queued = {program for (_, program), each in QUEUE._waiting.items() if each <= need}
    needed = {*programs_of(calls, registry().backends["mock"], H100, configs=1)}
    missed[f"{job.__name__} {shape}"] = len(needed) > 8 and [p.name for p in needed - queued]

for job, first in ((generate, (1, 20)), (train, (2, 100))):
    try:
        job(*first)
    except KeyboardInterrupt:
        pass
    check(job, first, Need.SOON)
    for later in ((1, 700), (8, 100), (40, 30)) if job is generate else ():
        check(job, later, Need.LIKELY)
print(json.dumps([missed, torch.equal(state, torch.get_rng_state()), "tilelang" in sys.modules]))
"""
SIDE_BY_SIDE = """
import sys, time, torch
from tileops.backend import Program
from tileops_core.compiling.queue import FORECASTS, QUEUE, Need

x, broken = torch.ones(3, 64), Program("tileops_cuda.nowhere:program", ())
ctypes.c_int.in_dll(driver, "quiet").value = 1
model = torch.nn.Identity()
FORECASTS[model] = lambda model, target, call: QUEUE.add(target, [broken], Need.SOON)
tileops.functional.rms_norm(x)
QUEUE.wait(H100, [broken])
start, later = time.monotonic(), [broken._replace(static=(("again", 1),))]
QUEUE.add(H100, later, Need.NOW)
QUEUE.wait(H100, later)
assert time.monotonic() - start < 20, "an idle queue wakes at once"
print(tileops.cache_info().compiles, "tilelang" in sys.modules, *QUEUE.failures.values())
"""


def test_the_first_call_foresees_its_own_step_and_later_sizes(with_mock_driver, tmp_path):
    printed = with_mock_driver(FORECAST, TILEOPS_CACHE_DIR=str(tmp_path))
    missed, drew_nothing, imported = json.loads(printed)
    assert [*missed.values()] == [[]] * 5, missed
    assert drew_nothing and not imported


def test_another_process_compiles_and_a_failure_there_harms_no_other(with_mock_driver, tmp_path):
    printed = with_mock_driver(SIDE_BY_SIDE, TILEOPS_CACHE_DIR=str(tmp_path))
    assert printed.startswith("1 False ModuleNotFoundError")
