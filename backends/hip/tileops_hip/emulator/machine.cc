// A GPU on one CPU thread. Each lane is a fibre, which runs until it needs other lanes.
//
// A wave runs alone from one barrier to the next, the waves of odd blocks in reverse order, and LDS
// starts as NaN. So a missing barrier gives a wrong answer every time.
#include "machine.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace tileops_emulator {

constexpr int kMostThreads = 1024, kLdsBytes = 160 << 10, kFenceBytes = 1 << 10;
// The odd size keeps the stacks' tops in different lines of the CPU's cache.
constexpr size_t kStackBytes = (256 << 10) + 17 * 64;

Index thread_index, block_index, block_size, grid_size;
alignas(1024) unsigned char dynamic_lds[kLdsBytes + kFenceBytes];

namespace {

enum State { kReady, kExchanging, kMultiplying, kAtBarrier, kDone, kStates };

// For __builtin_setjmp. Unlike swapcontext, it makes no system call.
struct Place {
  void *words[5];
};

struct Lane {
  Place start, resume;
  State state;
  Index index;
  uint64_t value;
  int source;
  const void *a, *b;
  void *sums;
  bool bfloat16;
};

Lane lanes[kMostThreads], *current;
int fibres;
Place scheduler;
const Kernel *running;
const TVMFFIAny *running_arguments;
const char *failure, *reported;
pthread_mutex_t busy = PTHREAD_MUTEX_INITIALIZER;

// A fork waits for the launch to end, or its child would find the machine busy for ever.
void take_machine() { pthread_mutex_lock(&busy); }
void free_machine() { pthread_mutex_unlock(&busy); }
const int fork_handlers = pthread_atfork(take_machine, free_machine, free_machine);

[[noreturn, gnu::noipa]] void jump(Place &to) { __builtin_longjmp(to.words, 1); }

[[gnu::noipa]] void switch_to(Place &to, Place &from) {
  if (!__builtin_setjmp(from.words)) jump(to);
}

void wait(State state) {
  current->state = state;
  switch_to(scheduler, current->resume);
}

// It never returns, so `start` stays good for every later block.
void fibre() {
  if (!__builtin_setjmp(current->start.words)) jump(scheduler);
  running->run(running_arguments);
  current->state = kDone;
  jump(scheduler);
}

[[gnu::noipa]] bool add_fibre() {
  static ucontext_t context;
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  static void *stacks = mmap(0, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (stacks == MAP_FAILED) return false;
  getcontext(&context);
  context.uc_stack.ss_sp = (char *)stacks + fibres * kStackBytes;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fibre, 0);
  current = &lanes[fibres++];
  if (!__builtin_setjmp(scheduler.words)) setcontext(&context);
  return true;
}

inline float widen(uint16_t bits, bool bfloat16) {
  if (bfloat16) return __builtin_bit_cast(float, uint32_t(bits) << 16);
  const uint32_t size = (bits & 0x7fffu) << 13, sign = (bits & 0x8000u) << 16;
  if (size >= 0x7c00u << 13) return __builtin_bit_cast(float, sign | 0x7f800000u | size);
  return __builtin_bit_cast(float, sign | size) * 0x1p112f;
}

// Lane l holds a[l % 16][k] and b[k][l % 16] for the four k from 4 * (l / 16), and the sums of the
// same four rows in column l % 16.
void multiply_wave(Lane *wave) {
  using Four = float __attribute__((vector_size(16)));
  Four a[16][4];
  float b[16][16];
  for (int l = 0; l < kWave; ++l) {
    uint16_t a_bits[4], b_bits[4];
    memcpy(a_bits, wave[l].a, sizeof a_bits);
    memcpy(b_bits, wave[l].b, sizeof b_bits);
    for (int e = 0; e < 4; ++e) {
      a[l / 16 * 4 + e][l % 16 / 4][l % 4] = widen(a_bits[e], wave[l].bfloat16);
      b[l % 16][l / 16 * 4 + e] = widen(b_bits[e], wave[l].bfloat16);
    }
  }
  for (int column = 0; column < 16; ++column) {
    Four sums[4];
    for (int rows = 0; rows < 4; ++rows) memcpy(&sums[rows], wave[rows * 16 + column].sums, 16);
    for (int k = 0; k < 16; ++k)
      for (int rows = 0; rows < 4; ++rows) sums[rows] += a[k][rows] * b[column][k];
    for (int rows = 0; rows < 4; ++rows) memcpy(wave[rows * 16 + column].sums, &sums[rows], 16);
  }
}

void exchange_in_wave(Lane *wave, int size) {
  uint64_t offered[kWave];
  for (int l = 0; l < kWave; ++l)
    offered[l] = l < size && wave[l].state == kExchanging ? wave[l].value : ~uint64_t(0);
  for (int l = 0; l < size; ++l)
    if (wave[l].state == kExchanging) wave[l].value = offered[wave[l].source % kWave];
}

// Runs a wave to its next barrier, and says whether it reached one.
bool run_wave(Lane *wave, int size) {
  for (State ready = kAtBarrier;;) {
    int count[kStates] = {};
    for (current = wave; current < wave + size; ++current) {
      if (current->state == ready || current->state == kReady) {
        thread_index = current->index;
        switch_to(current->resume, scheduler);
        if (failure) return false;
      }
      ++count[current->state];
    }
    if (count[kExchanging]) {
      exchange_in_wave(wave, size);
      ready = kExchanging;
    } else if (count[kMultiplying] == kWave) {
      multiply_wave(wave);
      ready = kMultiplying;
    } else if (count[kMultiplying]) {
      failure = "only part of a wave reached an MFMA";
      return false;
    } else {
      return count[kAtBarrier];
    }
  }
}

void run_block(int threads, size_t lds_bytes, bool reversed) {
  memset(dynamic_lds, 0xff, lds_bytes + kFenceBytes);
  for (int t = 0; t < threads; ++t) {
    lanes[t].resume = lanes[t].start;
    lanes[t].state = kReady;
  }
  const int waves = (threads + kWave - 1) / kWave;
  for (int waiting = waves; waiting;) {
    waiting = 0;
    for (int w = 0; w < waves && !failure; ++w) {
      const int first = (reversed ? waves - 1 - w : w) * kWave;
      waiting += run_wave(lanes + first, threads - first < kWave ? threads - first : kWave);
    }
    if (!failure && waiting && waiting < waves) failure = "only some waves reached a barrier";
    if (failure) return;
  }
  for (size_t i = lds_bytes; i < lds_bytes + kFenceBytes; ++i)
    if (dynamic_lds[i] != 0xff) failure = "a block wrote past its LDS";
}

int64_t size_of(const char *name, int64_t otherwise) {
  for (int i = 0; running->sizes[i]; ++i)
    if (strstr(running->sizes[i], name)) return running_arguments[running->parameters + i].v_int64;
  return otherwise;
}

void run_grid() {
  const auto extent = [](const char *name) { return unsigned(size_of(name, 1)); };
  grid_size = {extent("blockIdx.x"), extent("blockIdx.y"), extent("blockIdx.z")};
  block_size = {extent("threadIdx.x"), extent("threadIdx.y"), extent("threadIdx.z")};
  const unsigned threads = block_size.x * block_size.y * block_size.z;
  const uint64_t blocks = uint64_t(grid_size.x) * grid_size.y * grid_size.z;
  const size_t lds_bytes = size_of("dyn_shared_memory", 0);
  if (!blocks || threads > kMostThreads || lds_bytes > kLdsBytes ||
      uint64_t(grid_size.x) * block_size.x >> 32) {
    failure = "the GPU would refuse a launch of this size";
    return;
  }
  while (fibres < int(threads)) {
    if (!add_fibre()) {
      failure = "there is no memory for the lanes' stacks";
      return;
    }
  }
  const auto place = [](uint64_t i, Index size) {
    const uint64_t row = i / size.x;
    return Index{unsigned(i % size.x), unsigned(row % size.y), unsigned(row / size.y)};
  };
  for (unsigned t = 0; t < threads; ++t) lanes[t].index = place(t, block_size);
  for (uint64_t block = 0; block < blocks && !failure; ++block) {
    block_index = place(block, grid_size);
    run_block(threads, lds_bytes, block % 2);
  }
}

} // namespace

void barrier() { wait(kAtBarrier); }

uint64_t exchange(uint64_t value, int source) {
  current->value = value;
  current->source = source;
  wait(kExchanging);
  return current->value;
}

void multiply(const void *a, const void *b, void *sums, bool bfloat16) {
  current->a = a;
  current->b = b;
  current->sums = sums;
  current->bfloat16 = bfloat16;
  wait(kMultiplying);
}

void fail(const char *reason) {
  failure = reason;
  jump(scheduler);
}

void report(const char *reason) { reported = reason; }

int launch(const Kernel &kernel, const TVMFFIAny *arguments) {
  pthread_mutex_lock(&busy);
  running = &kernel;
  running_arguments = arguments;
  failure = reported = nullptr;
  run_grid();
  const char *reason = failure ? failure : reported;
  pthread_mutex_unlock(&busy);
  if (!reason) return 0;
  char message[256];
  snprintf(message, sizeof message, "in %s on the emulator, %s", kernel.name, reason);
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

} // namespace tileops_emulator
