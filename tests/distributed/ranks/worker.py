"""One rank: `worker.py STORE RANK RANKS MODULE...` runs the modules' `check_` functions."""

import sys
import time
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tileops

store, rank, ranks, *modules = sys.argv[1:]
tileops.set_backend("interpreter")
dist.init_process_group(
    "gloo",
    init_method=f"file://{store}",
    rank=int(rank),
    world_size=int(ranks),
    timeout=timedelta(seconds=300),
)
mesh = init_device_mesh("cpu", (int(ranks),))
for module in modules:
    checks = [f for name, f in vars(import_module(module)).items() if name.startswith("check_")]
    assert checks
    for check in checks:
        torch.manual_seed(0)
        start = time.perf_counter()
        check(mesh)
        print(
            f"{module}.{check.__name__} passed in {time.perf_counter() - start:.1f} s", flush=True
        )
dist.destroy_process_group()
