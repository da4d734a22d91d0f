"""Random traffic, failures included, against a plain list of each sequence's tokens."""

import copy
import pickle
from contextlib import nullcontext, suppress
from itertools import accumulate, chain

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tileops.functional import write_cache_
from tileops.layers import CacheFullError, PagedKVCache

LAYERS, TOKENS = 2, 24
COUNTS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3)
PICK = st.integers(0, 3)


def attend(step, layer, tokens, **options):
    """With equal scores, a query gives the mean of the values that it sees."""
    v = (torch.tensor(tokens) + 1000.0 * layer)[:, None, None].expand(-1, 1, 8)
    zeros = torch.zeros(len(v), 1, 8)
    return step.attend(layer, zeros, zeros, v, causal=True, **options)[:, 0, 0] - 1000 * layer


class Server(RuleBasedStateMachine):
    """A forward pass gives what it would if no failed one had happened, or raises.

    It may raise only while one of its sequences holds a failed step's tokens.
    """

    @initialize(page=st.sampled_from([1, 2, 3, 8]), spare_layers=st.integers(0, 1))
    def start(self, page, spare_layers):
        self.page, self.pages = page, TOKENS // page
        self.cache = PagedKVCache(self.pages, page, 1, 8, num_layers=LAYERS + spare_layers)
        self.tokens = {self.cache.allocate(): [] for _ in range(2)}
        self.forked = False
        self.spoiled, self.finished, self.last_token, self.last_counts = set(), [], 0, [(0, 1)]

    def choose(self, pick):
        return [*self.tokens][pick % len(self.tokens)]

    def draw(self, counts):
        new = {self.choose(pick): count for pick, count in counts}
        self.last_counts = counts
        for sequence, count in new.items():
            new[sequence] = [float(self.last_token + i) for i in range(count)]
            self.last_token += count
        return new

    def append(self, new):
        return self.cache.append({sequence: len(own) for sequence, own in new.items()})

    def pages_with(self, *steps):
        grown = (sum((new.get(s, []) for new in steps), own) for s, own in self.tokens.items())
        return sum(-(-len(own) // self.page) for own in grown)

    def finish(self, step, new):
        outs = [attend(step, layer, [*chain(*new.values())]) for layer in range(LAYERS)]
        means = []
        for sequence, own in new.items():
            sums = [*accumulate(self.tokens[sequence] + own)]
            means += [sums[i] / (i + 1) for i in range(len(sums) - len(own), len(sums))]
            self.tokens[sequence] += own
        for out in outs:
            assert out.tolist() == pytest.approx(means, abs=1e-3)
        self.spoiled -= {sequence for sequence, own in new.items() if own}
        ends = {sequence: len(self.tokens[sequence]) for sequence, own in new.items() if own}
        self.finished = [*self.finished[-3:], (step, ends, step._places.slots)]

    @precondition(lambda self: len(self.tokens) < 4)
    @rule()
    def allocate(self):
        self.tokens[self.cache.allocate()] = []

    @rule(pick=PICK)
    def fork(self, pick):
        parent = self.choose(pick)
        if parent in self.spoiled:
            return
        if len(self.tokens) == 4:
            self.cache.free(oldest := next(s for s in self.tokens if s != parent))
            del self.tokens[oldest]
            self.spoiled.discard(oldest)
        free = self.cache.free_pages
        self.tokens[self.cache.fork(parent)] = [*self.tokens[parent]]
        assert self.cache.free_pages == free
        self.forked = True
        for _, ends, _ in self.finished:
            if parent in ends:
                ends[parent] = -1

    @rule(counts=COUNTS)
    def forward(self, counts):
        new = self.draw(counts)
        try:
            self.finish(self.append(new), new)
        except CacheFullError:
            assert self.spoiled or self.pages_with(new) > self.pages
        except ValueError as error:
            assert self.spoiled & new.keys() and "never stored" in str(error)
            self.spoiled |= new.keys()

    @rule()
    def try_again(self):
        self.forward(self.last_counts)

    @rule(
        counts=COUNTS, layers=st.integers(0, LAYERS - 1), inside=st.booleans(), block=st.booleans()
    )
    def fail(self, counts, layers, inside, block):
        new = self.draw(counts)
        with suppress(CacheFullError, ValueError, MemoryError):
            step = self.append(new)
            with step if block else nullcontext():
                self.spoiled |= set() if block else new.keys()
                for layer in range(layers):
                    attend(step, layer, [*chain(*new.values())])
                if inside:  # This raises once the tokens are in the pool.
                    attend(step, layers, [*chain(*new.values())], softcap=-1.0)
                raise MemoryError

    @precondition(lambda self: not self.spoiled)
    @rule(first=COUNTS, second=COUNTS)
    def append_ahead(self, first, second):
        news = self.draw(first), self.draw(second)
        if self.pages_with(*news) <= self.pages:
            for step, new in [(self.append(new), new) for new in news]:
                self.finish(step, new)

    @rule(pick=PICK, dropped=st.integers(0, 4))
    def truncate(self, pick, dropped):
        sequence = self.choose(pick)
        own = self.tokens[sequence]
        del own[max(len(own) - dropped, 0) :]
        self.cache.truncate(sequence, len(own))
        self.spoiled.discard(sequence)
        for _, ends, _ in self.finished:
            if ends.get(sequence, 0) > len(own):
                ends[sequence] = -1

    @rule(pick=PICK)
    def free(self, pick):
        sequence = self.choose(pick)
        self.cache.free(sequence)
        del self.tokens[sequence]
        self.spoiled.discard(sequence)
        self.tokens[self.cache.allocate()] = []

    @rule()
    def use_stale_steps(self):
        for step, ends, slots in self.finished:
            freed = ends.keys() - self.tokens.keys()
            if freed or -1 in ends.values():
                with pytest.raises(ValueError, match="no longer valid"):
                    attend(step, 0, [0.0] * len(slots))
            if (
                freed == ends.keys() and not self.forked
            ):  # As a replayed graph would, with no check.
                write_cache_(step.values[0], torch.full((len(slots), 1, 8), 1e6), slots)

    @rule()
    def count(self):
        lengths = {sequence: self.cache.length(sequence) for sequence in self.tokens}
        held = sum(-(-length // self.page) for length in lengths.values())
        assert self.forked or self.cache.free_pages == self.pages - held
        table = self.cache.append(dict.fromkeys(lengths.keys() - self.spoiled, 0)).block_table
        assert self.spoiled or self.cache.free_pages == self.pages - len(table[table >= 0].unique())
        assert all(lengths[s] == len(self.tokens[s]) for s in lengths.keys() - self.spoiled)

    @rule(pickled=st.booleans())
    def go_on_with_a_copy(self, pickled):
        self.cache = (
            pickle.loads(pickle.dumps(self.cache)) if pickled else copy.deepcopy(self.cache)
        )
        self.finished = []


TestServer = Server.TestCase
TestServer.settings = settings(
    max_examples=60, stateful_step_count=40, derandomize=True, database=None, deadline=None
)
