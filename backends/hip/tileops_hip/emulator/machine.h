// What a kernel and its launcher may ask of the emulated GPU.
#pragma once
#include <tvm/ffi/c_api.h>

namespace tileops_emulator {

constexpr int kWave = 64;

struct Index {
  unsigned x, y, z;
};

// The running lane's.
extern Index thread_index, block_index, block_size, grid_size;
extern unsigned char dynamic_lds[];

void barrier();
// Every lane of the wave that is still running offers a value, and gets that of lane `source`.
uint64_t exchange(uint64_t value, int source);
// A lane's share of the 16×16×16 MFMA: four 16-bit elements of `a` and `b`, four floats of `sums`.
void multiply(const void *a, const void *b, void *sums, bool bfloat16);
// Ends the launch with a Python exception.
[[noreturn]] void fail(const char *reason);
// The same exception, but only once the launch has ended: a GPU's other lanes would go on too.
void report(const char *reason);

struct Kernel {
  const char *name;
  void (*run)(const TVMFFIAny *arguments);
  int parameters;
  // The names of the sizes that follow the parameters in a launch, ended by a null.
  const char *sizes[8];
};

int launch(const Kernel &kernel, const TVMFFIAny *arguments);

} // namespace tileops_emulator
