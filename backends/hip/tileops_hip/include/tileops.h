// What a generated kernel includes, on a GPU and on the emulator alike.
#pragma once
#include <tl_templates/hip/common.h>
#include <tl_templates/hip/reduce.h>
#include <tl_templates/hip/scan.h>

#include "tileops_fp8.h"

namespace tl {
// Copies to LDS pass through registers, so the barrier after a wait is all that they need.
TL_DEVICE void cp_async_commit() {}
template <int InFlight> TL_DEVICE void cp_async_wait() {}

template <int Bytes> TL_DEVICE void cp_async_gs_conditional(void *to, const void *from, bool read) {
  typedef unsigned Words __attribute__((vector_size(Bytes)));
  *(Words *)to = read ? *(const Words *)from : Words{};
}

template <int Bytes> TL_DEVICE void cp_async_gs(void *to, const void *from) {
  cp_async_gs_conditional<Bytes>(to, from, true);
}
} // namespace tl

// HIP's own `__assert_fail` is never inlined, which gives every lane of its kernel a stack.
#ifndef __assert_fail
template <int Size> TL_DEVICE void print_and_trap(const char (&message)[Size]) {
  __ockl_fprintf_append_string_n(__ockl_fprintf_stderr_begin(), message, Size, /* is_last = */ 1);
  __builtin_trap();
}
#define __assert_fail(message, ...) print_and_trap(message "\n")
#endif

// The caller multiplies by `lanes` again, and the assumption lets the compiler drop both steps.
template <typename Index> TL_DEVICE Index whole_vectors(Index index, int lanes) {
  __builtin_assume((index & (lanes - 1)) == 0);
  return index >> __builtin_ctz(lanes);
}

// TileLang fills a vector of 16 bytes with an argument for each.
template <typename... Bytes>
TL_DEVICE uint4 make_uint4(uchar a, uchar b, uchar c, uchar d, uchar e, Bytes... others) {
  const uchar bytes[sizeof(uint4)] = {a, b, c, d, e, others...};
  uint4 vector;
  __builtin_memcpy(&vector, bytes, sizeof vector);
  return vector;
}
