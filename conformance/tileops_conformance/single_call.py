"""Make one trial's call on an accelerator, and wait for it: `python -m ... BACKEND OP TRIAL`."""

import sys

import torch

import tileops
from tileops_conformance.target import Target
from tileops_conformance.trial import Trial
from tileops_core.dispatch import find_operator
from tileops_core.registry import registry


def main(backend: str, op: str, trial_id: str) -> None:
    target, spec = Target(registry().require(backend), (op,)), find_operator(op).spec
    trials = (
        Trial(spec, case, dtype, target.device)
        for case in spec.cases()
        for dtype in target.dtypes(case)
    )
    trial = next(trial for trial in trials if trial.id == trial_id)
    arguments = trial.arguments()
    tileops.set_backend(backend)
    if target.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")  # A check may not wait for the device.
    trial.run(arguments)
    if target.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    trial.hardware.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
