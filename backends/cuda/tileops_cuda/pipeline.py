"""How a Hopper block's producer warp and its consumer warpgroups hand tiles to each other.

Thread 0..127 is the producer's warpgroup, of which one warp works. The consumers follow it.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import CONSUMERS, SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_portable.language import QUICK_PROVER, Buffer, Expr

THREADS = WARPGROUP * (1 + CONSUMERS)
# For a thread of the producer and of a consumer, by the number of consumers.
_REGISTERS = {2: (24, 240), 3: (32, 160)}
# These programs place every barrier themselves.
PASS_CONFIGS = {
    **QUICK_PROVER,
    "tl.disable_wgmma": False,
    "tl.disable_tma_lower": False,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
}

# TileLang's own named barriers take only constant ids.
PRELUDE = """
__device__ __forceinline__ void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
"""
# Starts copying 16 bytes from `row + column` bytes into a tensor, or zeros if the row is `MISSING`.
GATHER_PRELUDE = """
__device__ __forceinline__ void copy_vector(void* to, const void* from, long long row, int column) {
  asm volatile("{ .reg .pred missing; setp.lt.s32 missing, %2, 0;"
    "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, missing; }"
    ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"((const char*)from + row + column),
      "r"((int)(row >> 32)) : "memory");
}
"""
MISSING = -16


def row_offset(tensor: Buffer, row: tuple[Expr, ...], present: Expr, column: Expr = 0) -> Expr:
    """In bytes. A missing row is read as zeros."""
    element = sum(index * stride for index, stride in zip(row, tensor.strides, strict=False))
    return T.if_then_else(present, (element + column) * tensor.dtype.bytes, T.int64(MISSING))


def with_accumulators(source: str, columns: int) -> str:
    """Complete the inline PTX of a WGMMA that adds so many columns to `d`. `@REGISTERS` and
    `@OPERANDS` stand for those, and `%@0` to `%@9` for the operands that follow them."""
    count = columns // 2
    for index in range(10):
        source = source.replace(f"@{index}", str(count + index))
    source = source.replace("@REGISTERS", ", ".join(f"%{index}" for index in range(count)))
    return source.replace("@OPERANDS", ", ".join(f'"+f"(d[{index}])' for index in range(count)))


def named_sync(barrier: Expr, threads: int) -> Expr:
    return T.call_extern("handle", "named_sync", barrier, threads)


def named_arrive(barrier: Expr, threads: int) -> Expr:
    return T.call_extern("handle", "named_arrive", barrier, threads)


def uniform(value: Expr) -> Expr:
    """Tell the compiler that a value is the same across the warp, by shuffling it."""
    return T.shfl_sync(value, 0)


def consumer_index() -> Expr:
    return uniform(T.get_thread_binding() // WARPGROUP - 1)


def sync_consumer(consumer: Expr) -> Expr:
    """Wait for the threads of this warpgroup alone. Barriers 1 to 3 are taken for this."""
    return named_sync(1 + consumer, WARPGROUP)


@dataclass(frozen=True)
class Ring:
    """Barriers for a ring of shared-memory slots. Both sides count the tiles that have passed:
    tile number `step` lives in slot `step % slots`."""

    full: Buffer
    empty: Buffer
    slots: int

    def slot(self, step: Expr) -> Expr:
        return T.cast(T.cast(step, "uint32") % self.slots, "int32")

    def _lap(self, step: Expr) -> Expr:
        return T.cast(T.cast(step, "uint32") // self.slots % 2, "int32")

    def wait_empty(self, step: Expr) -> Expr:
        # A new barrier counts as having finished lap 1, so the first lap does not wait.
        return T.barrier_wait(self.empty[self.slot(step)], self._lap(step) ^ 1)

    def barrier(self, step: Expr) -> Expr:
        """What the loads of this step report to."""
        return self.full[self.slot(step)]

    def commit(self, step: Expr) -> Expr:
        """Every load of this step has been issued."""
        return T.barrier_arrive(self.barrier(step))

    def commit_warp(self, step: Expr) -> None:
        """This warp has written its part, to a ring that counts each warp as one writer."""
        _arrive_once_per_warp(self.full, self.slot(step))

    def commit_copies(self, step: Expr) -> Expr:
        """Commit once this thread's asynchronous copies so far have landed."""
        return T.cp_async_barrier_noinc(self.barrier(step))

    def wait_full(self, step: Expr) -> Expr:
        return T.barrier_wait(self.barrier(step), self._lap(step))

    def release(self, step: Expr) -> None:
        """This warp has finished with the slot."""
        _arrive_once_per_warp(self.empty, self.slot(step))


@T.macro
def _arrive_once_per_warp(barriers: Buffer, slot: Expr) -> None:
    if T.get_thread_binding() % WARP == 0:
        T.barrier_arrive(barriers[slot])


@dataclass(frozen=True)
class _ClusterRing(Ring):
    """A slot is free once every block of the cluster has finished with it."""

    blocks: int

    def release(self, step: Expr) -> None:
        _tell_each_block(self.empty, self.slot(step), self.blocks)


@T.macro
def _tell_each_block(barriers: Buffer, slot: Expr, blocks: int) -> None:
    lane = T.get_thread_binding() % WARP
    if lane < blocks:
        T.mbarrier_arrive(barriers[slot], lane)


@T.macro
def alloc_ring(
    slots: int, writers: int = WARP, readers: int = CONSUMERS * WARPGROUP, cluster: int = 1
) -> Ring:
    """For so many threads on each side, in each block of the cluster."""
    full = T.alloc_barrier([writers] * slots)
    allocate = T.meta_var(T.alloc_cluster_barrier if cluster > 1 else T.alloc_barrier)
    empty = allocate([cluster * readers // WARP] * slots)
    return _ClusterRing(full, empty, slots, cluster) if cluster > 1 else Ring(full, empty, slots)


def give_up_registers(consumers: int = CONSUMERS) -> Expr:
    return T.dec_max_nreg(_REGISTERS[consumers][0])


def take_registers(consumers: int = CONSUMERS) -> Expr:
    return T.inc_max_nreg(_REGISTERS[consumers][1])


@T.macro
def finish_wgmma(in_flight: int, result: Buffer) -> None:
    """Wait until only that many WGMMAs are running, and keep reads of `result` after the wait."""
    T.wait_wgmma(in_flight)
    pin(result)


def pin(accumulator: Buffer, abreast: int = 1) -> None:
    """Keep the compiler from moving work on the accumulator across this point. So many warpgroups
    split its columns."""
    T.warpgroup_fence_operand(accumulator, num_regs=accumulator.shape[1] // (2 * abreast))


@T.macro
def store_rows(
    shared: Buffer, columns: int, consumer: Expr, destination: Buffer, corner: tuple[Expr, ...]
) -> None:
    """Send the 64 rows that this consumer has just written to `shared` to the tile at `corner`.
    Nothing waits for them to arrive; `wait_for_store` frees `shared` for the next."""
    T.fence_proxy_async()
    sync_consumer(consumer)
    row, panel = consumer * 64, T.meta_var(min(SWIZZLE_BYTES // shared.dtype.bytes, columns))
    for column in tuple(range(0, columns, panel)):
        T.tma_copy(
            shared[row : row + 64, column : column + panel],
            _panel(destination, corner, row, column, panel),
            leader_scope_threads=WARPGROUP,
        )


@T.macro
def wait_for_store(consumer: Expr) -> None:
    """Until TMA has read all that this consumer gave it."""
    T.tma_store_wait(0)
    sync_consumer(consumer)


def _panel(tensor: Buffer, corner: tuple[Expr, ...], row: Expr, column: int, width: int) -> Buffer:
    """64 rows of a matrix, a batch of matrices, or a `[batch, row, head, column]` tensor."""
    index = list(corner[-len(tensor.shape) :])
    row_axis = min(1, len(index) - 2)
    index[row_axis] = slice(index[row_axis] + row, index[row_axis] + row + 64)
    index[-1] = slice(index[-1] + column, index[-1] + column + width)
    return tensor[tuple(index)]
