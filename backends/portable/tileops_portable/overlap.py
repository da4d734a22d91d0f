"""Let a launch start while the one before it ends, on cards that can.

A step of decoding is hundreds of short launches. With this, each is already on the processors when
its inputs are ready.
"""

import tilelang.language as T


@T.macro
def wait_for_inputs(overlap: bool) -> None:
    """It must come before every load and store."""
    if overlap:
        T.pdl_sync()


@T.macro
def let_next_start(overlap: bool) -> None:
    """The next launch still waits for all of this one before it reads anything."""
    if overlap:
        T.pdl_trigger()


def pass_through(overlap: bool) -> None:
    """For a short launch, which the next should not even wait to see start."""
    let_next_start(overlap)
    wait_for_inputs(overlap)
