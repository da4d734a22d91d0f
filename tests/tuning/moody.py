"""A plugin whose candidates are slow, quick or faulty. `eps` picks the list of them."""

import os
import time

from tileops.backend import Backend, Kernel, cache_dir, cached_build, hookimpl
from tileops_core.reference import ReferenceKernel
from tileops_core.specs import SPECS

PLAIN, BEST_FIRST, FAULTY, HANGING, SLOW_TO_BUILD = 1e-6, 2e-6, 3e-6, 4e-6, 5e-6
HELD_BACK, NEVER_BUILT = 6e-6, 7e-6
GATE = "gate"
"""While the cache has a file of this name, those two do not finish building."""
FAULTS = ("wrong", "one_wrong", "idle", "crashes", "raises", "unbuildable")
launched = []


def _configs(*pairs):
    return [{"mood": mood, "pause": pause} for mood, pause in pairs]


class MoodyNorm(Kernel):
    name = "moody_norm"
    arguments = ("x", "eps")
    deterministic = True

    def __init__(self, has_rule):
        self._has_rule = has_rule

    def has_rule_for(self, device):
        return self._has_rule

    def configs(self, call):
        return {
            PLAIN: _configs(("slow", 0.03), ("quick", 0), ("slower", 0.05)),
            BEST_FIRST: _configs(("quick", 0), ("slow", 0.03)),
            FAULTY: _configs(("slow", 0.05), *((fault, 0) for fault in FAULTS), ("fair", 0.02)),
            HANGING: _configs(("slow", 0.03), ("hangs", 1000)),
            SLOW_TO_BUILD: _configs(("slow", 0.03), ("laborious", 0)),
            HELD_BACK: _configs(("slow", 0.03), ("held", 0)),
            NEVER_BUILT: _configs(("slow", 0.03), ("held for good", 0)),
        }[call.options["eps"]]

    def launcher(self, call, config):
        mood = config["mood"]
        if mood == "unbuildable":
            raise RuntimeError("too much shared memory")
        cached_build(mood, ".txt", lambda path: _build(path, mood), str)

        def launch(x, out):
            launched.append(mood)
            time.sleep(config["pause"])
            if mood == "crashes":
                os._exit(7)
            if mood == "raises":
                raise RuntimeError("an illegal address")
            if mood != "idle":
                out.copy_(x / (x.square().mean(-1, True) + call.options["eps"]).sqrt())
            out *= 1.01 if mood == "wrong" else 1
            out[-1, -1] += mood == "one_wrong"

        return launch


def _build(path, mood):
    time.sleep(2 * (mood == "laborious"))
    while mood.startswith("held") and (cache_dir() / GATE).exists():
        time.sleep(0.05)
    path.write_text(mood)


class AddingWrite(Kernel):
    """Adds, so that its target shows how many times it has run."""

    name = "adding_write"
    arguments = ("cache", "values", "slots")

    def configs(self, call):
        return [{"pause": 0.02}, {"pause": 0}]

    def launcher(self, call, config):
        def launch(cache, values, slots):
            time.sleep(config["pause"])
            page = cache.shape[1]
            cache[slots // page, slots % page] += values

        return launch


@hookimpl
def tileops_backends():
    return [
        Backend(
            name=name,
            interface_version=1,
            device_type="cpu",
            kernels={
                "rms_norm": [MoodyNorm(name == "ruled")],
                "write_cache_": [AddingWrite()],
                "add": [ReferenceKernel(SPECS["add"])],
            },
            auto=False,
        )
        for name in ("moody", "ruled")
    ]
