"""A stable sort of (token, choice) pairs by expert, in one launch and with no scratch.

The ids are few and lie in L2, so latency is the bound. Each expert has a block that reads them all,
as do the skipped pairs together, and no block waits for another.

- A thread counts the pairs of lower experts among its own, and notes those of the block's expert.
- These become bits in shared memory, in order of pair, with 32 pairs in a word.
- One prefix sum, over the threads' counts and then the words' bits, gives each pair its place.
"""

import tilelang.language as T

from tileops_portable.experts.pairs import WORD
from tileops_portable.language import Buffer, Expr, opaque

_LINE = 64


def _ones(word: Expr) -> Expr:
    return T.cast(T.popcount(word), "int32")


def _lowest(word: Expr) -> Expr:
    """The position of the lowest set bit."""
    return _ones((word - T.uint32(1)) & ~word)


def key_of(ids: Buffer, pair: Expr, experts: Expr) -> Expr:
    """The pair's expert, `experts` if it is skipped, and one more if there is no such pair."""
    unsigned = f"u{ids.dtype}"  # A negative id becomes a huge one.
    given = ids[T.min(pair, ids.shape[0] - 1)]  # Only a few guarded loads could be in flight.
    key = T.cast(T.min(T.cast(given, unsigned), T.cast(experts, unsigned)), "int32")
    return T.max(key, T.if_then_else(pair < ids.shape[0], 0, experts + 1))


def _sum_of_lines(sums: Buffer, count: Expr) -> Expr:
    lines = range(int(sums.shape[0]))
    return sum(T.if_then_else(line < count, sums[line, _LINE - 1], 0) for line in lines)


@T.macro
def sort_pairs(ids: Buffer, places: Buffer, offsets: Buffer, threads: int, overlap: bool) -> None:
    """With `overlap`, the next launch may start at once."""
    experts, chunk, lines = T.meta_var((offsets.shape[0], threads * WORD, threads // _LINE))
    with T.Kernel(experts + 1, threads=threads) as expert:
        words = T.alloc_shared((threads,), "uint32")
        # `T.cumsum` gives a line to each warp.
        sums = T.alloc_shared((2 * lines, _LINE), "int32")
        earlier = T.alloc_fragment((threads,), "int32")
        count = T.alloc_fragment((threads,), "int32")
        place = T.alloc_fragment((threads,), "int32")
        bits = T.alloc_fragment((threads,), "uint32")
        if overlap:
            T.pdl_trigger()
        T.assume(ids.shape[0] > 0)
        chunks = opaque(T.ceildiv(ids.shape[0], chunk))

        # The first chunk is counted below, so that most calls read their ids once.
        T.clear(earlier)
        for later in T.serial(chunks - 1):
            for t in T.Parallel(threads):
                for u in T.unroll(WORD):
                    key = key_of(ids, (later + 1) * chunk + u * threads + t, experts)
                    earlier[t] += T.cast(key < expert, "int32")

        for part in T.serial(chunks):
            for t in T.Parallel(threads):
                words[t] = 0
                bits[t] = 0
                count[t] = 0
                for u in T.unroll(WORD):
                    key = key_of(ids, part * chunk + u * threads + t, experts)
                    count[t] += T.cast(key < expert, "int32")
                    bits[t] = bits[t] | (T.cast(key == expert, "uint32") << T.cast(u, "uint32"))
                earlier[t] += T.if_then_else(part == 0, count[t], 0)
                count[t] = _ones(bits[t])
            T.sync_threads()
            for t in T.Parallel(threads):
                for _ in T.serial(count[t]):
                    word = _lowest(bits[t]) * (threads // WORD) + t // WORD
                    T.atomic_add(words[word % threads], T.uint32(1) << T.cast(t % WORD, "uint32"))
                    bits[t] = bits[t] & (bits[t] - T.uint32(1))
            T.sync_threads()
            for t in T.Parallel(threads):
                bits[t] = words[t]
                count[t] = _ones(bits[t])
                sums[t // _LINE, t % _LINE] = earlier[t]
                sums[lines + t // _LINE, t % _LINE] = count[t]
                earlier[t] += count[t]
            T.sync_threads()
            T.cumsum(sums, dim=1)
            T.sync_threads()
            for t in T.Parallel(threads):
                place[t] = _sum_of_lines(sums, lines + t // _LINE)
                place[t] += sums[lines + t // _LINE, t % _LINE]
                if T.And(t == threads - 1, part == chunks - 1):
                    offsets[expert] = place[t]
                for n in T.serial(count[t]):
                    places[part * chunk + t * WORD + _lowest(bits[t])] = place[t] - count[t] + n
                    bits[t] = bits[t] & (bits[t] - T.uint32(1))
