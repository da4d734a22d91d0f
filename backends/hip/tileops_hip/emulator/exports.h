// Joins TileLang's generated launcher to the emulator. It follows the kernels in their source.
#pragma once
#include "machine.h"

namespace tileops_emulator {

struct Argument {
  const TVMFFIAny &given;

  template <typename T> operator T *() const { return static_cast<T *>(given.v_ptr); }
  template <typename T> operator T() const {
    return given.type_index == kTVMFFIFloat ? T(given.v_float64) : T(given.v_int64);
  }
};

} // namespace tileops_emulator

// Each library defines these: its kernels, ended by a null name, and its own description.
extern const tileops_emulator::Kernel library_kernels[];
extern const char library_description[];

extern "C" {

// It finds nothing for the launcher's call that selects a device, which then does nothing.
int emulated_find(void *, const char *name, const void **found) {
  *found = nullptr;
  for (auto *kernel = library_kernels; kernel->name; ++kernel)
    if (!__builtin_strcmp(kernel->name, name)) *found = kernel;
  if (*found || !__builtin_strcmp(name, "__tvm_set_device")) return 0;
  TVMFFIErrorSetRaisedFromCStr("NotImplementedError", name);
  return -1;
}

int emulated_call(const tileops_emulator::Kernel *kernel, TVMFFIAny *arguments, int, TVMFFIAny *) {
  return kernel ? tileops_emulator::launch(*kernel, arguments) : 0;
}

int __tvm_ffi_description(void *, const TVMFFIAny *, int, TVMFFIAny *result) {
  const TVMFFIByteArray text = {library_description, __builtin_strlen(library_description)};
  return TVMFFIStringFromByteArray(&text, result);
}
}
