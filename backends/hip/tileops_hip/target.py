"""AMD Instinct GPUs, and an emulated one, as targets of tile programs."""

from dataclasses import dataclass
from functools import cache

import torch

from tileops_hip.probe import LDS_BYTES, chip_of
from tileops_portable.authoring import Target

WAVE = 64


@dataclass(frozen=True)
class HipTarget(Target):
    compiler_class = "tileops_hip.compiler:HipCompiler"
    chip: str
    device_index: int | None = None
    """The device to make current for each launch; None on a machine that has only one."""

    def refusal(self) -> str | None:
        if self.chip not in LDS_BYTES:
            return f"it needs one of {', '.join(LDS_BYTES)}, and the device is {self.chip}"
        return None


@cache
def target_of(device: torch.device) -> HipTarget:
    card = torch.cuda.get_device_properties(device)
    return HipTarget(
        processors=card.multi_processor_count,
        shared_bytes=LDS_BYTES.get(chip_of(card), 0),
        chip=chip_of(card),
        device_index=device.index if torch.cuda.device_count() > 1 else None,
    )


class EmulatedTarget(HipTarget):
    compiler_class = "tileops_hip.emulator.compiler:EmulatorCompiler"

    def has_rules(self) -> bool:
        return True


# A small GPU, so that test-sized calls reach the configurations that large calls get on a real one.
EMULATED = EmulatedTarget(processors=8, shared_bytes=LDS_BYTES["gfx942"], chip="gfx942")
