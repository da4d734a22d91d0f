"""Decide a call's configuration: the user's tuning, else the kernel's rule, else a new tuning."""

import os
from collections.abc import Callable, Sequence

from tileops_core.composition import Composition
from tileops_core.disk_cache import count_event
from tileops_core.forks import ProcessLock, no_fork
from tileops_core.plan import is_capturing
from tileops_core.plugin import Config
from tileops_core.routing import Route
from tileops_core.spec import Spec, Tensors
from tileops_core.tuning import store
from tileops_core.tuning.problem import Problem, nearest

DEFAULT_BUDGET = 120.0
requested_budgets: list[float] = []
"""One for each open `autotune` block. Not thread-local: autograd has threads of its own."""

# Two searches at once would spoil each other's timings.
_searching = ProcessLock()


def choose_config(
    spec: Spec, route: Route, tensors: Tensors, ask_again: Callable[[], None]
) -> Config | None:
    """None means the default for now: the call awaits a tuning, which a graph must not capture.

    Unless the user has asked for tuning, no call waits for candidates to compile. It gets the
    default, and another thread calls `ask_again` once they are ready.
    """
    call, kernel = route.call, route.require_kernel()
    if isinstance(kernel, Composition):  # Each part is tuned as a call of its own op.
        kernel.choose = lambda part, given: choose_config(
            part.spec, Route(part.call, route.backend, part.kernel, part.declined), given, ask_again
        )
    configs = kernel.configs(call)
    if len(configs) == 1 or call.deterministic:
        return configs[0]
    problem, tunings = Problem.of(route), store.user_tunings()
    tuning = tunings.find(problem)
    if _wants_search(route, problem, tuning, tunings):
        if is_capturing(call.device):
            return None
        with no_fork():  # Imported here, since it brings a progress bar and starts processes.
            from tileops_core.tuning.search import search, search_when_ready

        with _searching:
            tuning = tunings.reread(problem)  # Another thread or process may have just tuned it.
            if _wants_search(route, problem, tuning, tunings):
                if budgets := requested_budgets[:]:
                    found = search(spec, route, tensors, configs, max(budgets))
                else:
                    found = search_when_ready(
                        spec, route, tensors, configs, DEFAULT_BUDGET, ask_again
                    )
                if found:
                    tunings.add(tuning := found)
                    count_event("tunings")
    return _tuned(configs, tuning)


def stored_config(route: Route) -> Config:
    """What the call takes if nothing is tuned now."""
    tuning = None if route.call.deterministic else store.user_tunings().find(Problem.of(route))
    return _tuned(route.require_kernel().configs(route.call), tuning)


def _tuned(configs: Sequence[Config], tuning: store.Tuning | None) -> Config:
    return nearest(configs, tuning.config) if tuning and tuning.config else configs[0]


def _wants_search(
    route: Route, problem: Problem, tuning: store.Tuning | None, tunings: store.Tunings
) -> bool:
    if tuning is not None:
        return bool(requested_budgets) and not tuning.complete and problem not in tunings.made_here
    if requested_budgets:
        return True
    known = route.require_kernel().has_rule_for(route.call.device)
    return (problem in tunings.damaged or not known) and _tunes_at_first_use()


def _tunes_at_first_use() -> bool:
    setting = os.environ.get("TILEOPS_AUTOTUNE", "").strip() or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"TILEOPS_AUTOTUNE must be 0 or 1, got {setting!r}")
    return setting == "1"
