"""What a server does to the library: many threads, and shapes that never stop changing."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tileops import get_backend, use_backend
from tileops.functional import attention, gemm, rms_norm
from tileops_core.dispatch import OPERATORS

pytestmark = pytest.mark.slow


def block(x, weight, keys):
    """On a GPU, its product cuts K and its decode cuts the keys, so both use scratch memory."""
    q = rms_norm(gemm(x, weight)).view(len(x), 1, -1, 64)
    return attention(q, keys, keys)


def plain_block(x, weight, keys):
    q = F.rms_norm(x.float() @ weight.float().T, [len(weight)]).view(len(x), 1, -1, 64)
    return (q @ keys.float()[:, None, :, 0].mT / 8).softmax(-1) @ keys.float()[:, None, :, 0]


def test_eight_threads_on_their_own_streams(on_kernels):
    device, ops = on_kernels
    backend, on_gpu = get_backend(), device == "cuda"
    rounds, width, length = (200, 4096, 3000) if on_gpu else (1, 64, 40)

    def work(seed):
        seeded = torch.Generator(device).manual_seed(seed)
        with (
            use_backend(backend),
            torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext(),
        ):
            errors = []
            for turn in range(rounds):
                batch = 1 + turn % 3  # The threads share plans.
                sizes = (batch, width), (256, width), (batch, length + turn, 1, 64)
                given = [torch.randn(s, generator=seeded, device=device).bfloat16() for s in sizes]
                right = plain_block(*given)
                errors.append((block(*given) - right).norm() / right.norm())
            return torch.stack(errors).max().item()

    with ThreadPoolExecutor(8) as threads:
        assert all(error < 0.03 for error in threads.map(work, range(8)))
    assert ops() == {"gemm", "rms_norm", "attention"}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_changing_shapes_leave_host_memory_flat(on_kernels, monkeypatch):
    device, ops = on_kernels
    if device == "cpu":  # The plans are the real ones, but interpreting them would take hours.
        from tileops_portable.interpreter.program import InterpretedProgram

        monkeypatch.setattr(InterpretedProgram, "__call__", lambda *arguments: None)
    x, weight = torch.ones(2, 256, 64, dtype=torch.bfloat16, device=device)
    keys = torch.ones(64, 2000, 1, 64, dtype=torch.bfloat16, device=device)
    draw = random.Random(0)

    def after(calls):
        for _ in range(calls // 3):
            batch = draw.randint(1, 64)
            block(x[:batch], weight, keys[:batch, : draw.randint(1, 2000)])
        resident = resident_bytes()
        OPERATORS["attention"].plans.clear()  # Bounded, but at any level between empty and full.
        gc.collect()
        return resident, sys.getallocatedblocks()

    before, later = after(15_000), after(100_002)
    # One object or a hundred bytes for each new shape would be 30,000 objects or 3 MiB.
    assert later[0] - before[0] < 3 << 20 and later[1] - before[1] < 3000
    assert ops() == {"gemm", "rms_norm", "attention"}
