"""Products that run while a warp works on, where warpgroups can. Elsewhere each ends at once."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.language import Buffer

_WARPGROUP_ROWS = 64


@dataclass(frozen=True)
class Products:
    warpgroups: bool = False
    overlap: bool = True
    """It takes registers for several products at once."""

    def start(self, left: Buffer, right: Buffer, result: Buffer, **options: object) -> None:
        """Nothing but another product may touch `result` until `finish`."""
        _multiply(self._runs_on(result), (left, right, result), options)

    def finish(self, *results: Buffer) -> None:
        """Wait for every product, and then allow these results to be read."""
        if running := tuple(filter(self._runs_on, results)):
            _wait(running)

    def publish(self) -> None:
        """Show what this thread has put in shared memory to the products of the whole block."""
        _publish(self.warpgroups)

    def _runs_on(self, result: Buffer) -> bool:
        return self.warpgroups and self.overlap and int(result.shape[0]) % _WARPGROUP_ROWS == 0


@T.macro
def _multiply(runs_on: bool, tiles: tuple[Buffer, ...], options: dict[str, object]) -> None:
    if runs_on:
        T.wgmma_gemm(*tiles, **options)
    else:
        T.gemm(*tiles, **options)


@T.macro
def _wait(results: tuple[Buffer, ...]) -> None:
    T.wait_wgmma(0)
    for index in tuple(range(len(results))):
        size = T.meta_var(int(results[index].shape[0] * results[index].shape[1]))
        T.warpgroup_fence_operand(results[index], num_regs=size // T.get_thread_extent())


@T.macro
def _publish(warpgroups: bool) -> None:
    if warpgroups:
        T.fence_proxy_async()
    T.sync_threads()
