// Orders are tracked with vector clocks, one entry for each pipe of a block's three cores.
#include "machine.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <format>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace machine {
namespace {

constexpr int CORES = 3, CROSS_FLAGS = 16, MAX_CROSS_COUNT = 15;
constexpr int64_t CAPACITY[] = {192 << 10, 512 << 10, 64 << 10, 64 << 10, 128 << 10};
constexpr const char *PIPE_NAMES[] = {"S", "V", "MTE1", "MTE2", "MTE3", "M", "ALL", "FIX"};
constexpr const char *SPACE_NAMES[] = {"UB", "L1", "L0A", "L0B", "L0C", "a workspace"};

// How many of each pipe's instructions are known to have finished.
struct Clock : std::array<int64_t, CORES * PIPES> {
  void join(const Clock &other) {
    std::ranges::transform(*this, other, begin(), std::ranges::max);
  }
};

struct Access {
  Span span;
  bool writes;
  int lane;  // The index of its pipe in a Clock.
  int64_t number;
  const char *name;
};

struct Core {
  Clock known[PIPES] = {};
  int64_t issued[PIPES] = {};
  std::map<std::array<int, 3>, Clock> flags;
  std::vector<Access> history[GM];
  int pipe = S, awaited = -1;
  const char *name = "";
  bool finished = false;
};

struct Block {
  Core cores[CORES];
  std::deque<Clock> to_vector[2][CROSS_FLAGS], to_cube[2][CROSS_FLAGS];
  std::vector<Access> workspace_history;
};

struct Mapping {
  int64_t begin, end;
  bool workspace;
};

std::vector<Mapping> mappings;
std::string fault, reported;
std::optional<Block> state;
int block_index;
thread_local int core_index;
// A core holds it while it runs, so the cores take turns.
std::mutex turn;
std::condition_variable_any signalled;

Core &core() { return state->cores[core_index]; }

// What will have finished once the pipe has drained.
Clock drained(int pipe) {
  Clock clock = core().known[pipe];
  clock.join(core().known[S]);
  clock[core_index * PIPES + pipe] = core().issued[pipe];
  return clock;
}

bool can_pass(int index, int id) {
  if (index) return !state->to_vector[index - 1][id].empty();
  return !state->to_cube[0][id].empty() && !state->to_cube[1][id].empty();
}

bool deadlocked() {
  for (int index = 0; index < CORES; ++index) {
    const Core &other = state->cores[index];
    if (!other.finished && (other.awaited < 0 || can_pass(index, other.awaited))) return false;
  }
  return true;
}

bool overlap(const Span &a, const Span &b) {
  if (a.begin >= b.end() || b.begin >= a.end()) return false;
  if (a.pitch == 0 || a.pitch != b.pitch) return true;
  const int64_t column = ((b.begin - a.begin) % a.pitch + a.pitch) % a.pitch;
  return column < a.width || column + b.width > a.pitch;
}

void check_order(std::vector<Access> &history, const Access &now) {
  const Clock &known = core().known[core().pipe];
  Access *same = nullptr;
  for (Access &old : history) {
    if (!overlap(old.span, now.span)) continue;
    const bool own = old.lane == now.lane && old.number == now.number;
    if ((old.writes || now.writes) && !own && known[old.lane] < old.number && fault.empty()) {
      fault = std::format("{} on {} races with {} on {} of core {}, in {} at byte {}", now.name,
                          PIPE_NAMES[now.lane % PIPES], old.name, PIPE_NAMES[old.lane % PIPES],
                          old.lane / PIPES, SPACE_NAMES[now.span.space], now.span.begin);
    }
    if (old.span == now.span && old.lane == now.lane && old.writes == now.writes) same = &old;
  }
  if (same) {
    *same = now;
  } else {
    history.push_back(now);
  }
}

}  // namespace

void launch(int blocks, const std::function<void()> &kernel) {
  for (block_index = 0; block_index < blocks && fault.empty(); ++block_index) {
    state.emplace();
    {
      std::jthread threads[CORES];
      for (int index = 0; index < CORES; ++index) {
        threads[index] = std::jthread([&kernel, index] {
          std::lock_guard held(turn);
          core_index = index;
          kernel();
          require(core().flags.empty(), "a flag is still set at the end, for the next kernel");
          core().finished = true;
          signalled.notify_all();
        });
      }
    }
    for (int id = 0; id < CROSS_FLAGS; ++id) {
      for (int half = 0; half < 2; ++half) {
        require(state->to_vector[half][id].empty() && state->to_cube[half][id].empty(),
                "a cross-core flag is still set at the end, for the next kernel");
      }
    }
  }
}

bool is_cube() { return core_index == 0; }
int block() { return block_index; }
int vector_core() { return std::max(core_index - 1, 0); }

bool require(bool ok, const char *message) {
  if (!ok && fault.empty()) fault = message;
  return ok;
}

void issue(int pipe, const char *name) {
  const bool on_cube = pipe == M || pipe == MTE1 || pipe == FIX;
  require(is_cube() ? pipe != V && pipe != MTE3 : !on_cube, "this kind of core has no such pipe");
  // The scalar unit issues everything, and is the one pipe that finishes in order.
  core().known[S] = drained(S);
  core().known[pipe].join(core().known[S]);
  ++core().issued[pipe];
  core().pipe = pipe;
  core().name = name;
}

bool access(Span span, bool writes) {
  const int pipe = core().pipe;
  const Access now{span, writes, core_index * PIPES + pipe, core().issued[pipe], core().name};
  if (span.space != GM) {
    const bool inside = span.begin >= 0 && span.end() <= CAPACITY[span.space];
    require(pipe == S || span.begin % 32 == 0, "a tile does not start on a multiple of 32 bytes");
    check_order(core().history[span.space], now);
    return require(inside, "a tile lies outside its on-chip memory");
  }
  const auto owner = std::ranges::find_if(mappings, [&](const Mapping &mapping) {
    return mapping.begin <= span.begin && span.end() <= mapping.end;
  });
  if (!require(owner != mappings.end(), "a copy reaches outside its tensor")) return false;
  if (owner->workspace) check_order(state->workspace_history, now);
  return true;
}

void barrier(int pipe) {
  if (pipe != ALL) {
    core().known[pipe] = drained(pipe);
    return;
  }
  for (int other = 0; other < PIPES; ++other) core().known[S].join(drained(other));
}

void set(int from, int to, int id) {
  const bool fresh = core().flags.emplace(std::array{from, to, id}, drained(from)).second;
  require(fresh, "a flag is set twice with no wait between");
}

void wait(int from, int to, int id) {
  auto flag = core().flags.extract({from, to, id});
  if (require(!flag.empty(), "a pipe waits for a flag that is not set")) {
    core().known[to].join(flag.mapped());
  }
}

void set_cross(int pipe, int id) {
  for (int half = 0; half < 2; ++half) {
    if (!is_cube() && half != vector_core()) continue;
    auto &queue = (is_cube() ? state->to_vector : state->to_cube)[half][id];
    queue.push_back(drained(pipe));
    require(queue.size() <= MAX_CROSS_COUNT, "a cross-core flag's counter overflows");
  }
  signalled.notify_all();
}

void wait_cross(int id) {
  core().awaited = id;
  signalled.wait(turn, [&] { return can_pass(core_index, id) || deadlocked(); });
  core().awaited = -1;
  if (!require(can_pass(core_index, id), "the cores wait for each other")) return;
  for (int half = 0; half < 2; ++half) {
    if (!is_cube() && half != vector_core()) continue;
    auto &queue = (is_cube() ? state->to_cube : state->to_vector)[half][id];
    core().known[S].join(queue.front());
    queue.pop_front();
  }
}

void multiply(float *c, const float *a, const float *b, int m, int n, int k) {
  for (int i = 0; i < m; ++i) {
    for (int d = 0; d < k; ++d) {
      const float factor = a[i * k + d];
      for (int j = 0; j < n; ++j) c[i * n + j] += factor * b[d * n + j];
    }
  }
}

}  // namespace machine

// Let the next launch reach these bytes.
extern "C" void machine_map(int64_t begin, int64_t size, bool workspace) {
  machine::mappings.push_back({begin, begin + size, workspace});
}

// End a launch. Returns its first fault, or "".
extern "C" const char *machine_fault() {
  machine::mappings.clear();
  machine::reported = std::exchange(machine::fault, "");
  return machine::reported.c_str();
}
