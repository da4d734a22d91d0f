// As much of HIP as TileLang's kernels use. It avoids the C++ library, to keep builds short.
#pragma once
#include <stdint.h>

#include "../machine.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define __HIP_MEMORY_SCOPE_AGENT 0
#define threadIdx tileops_emulator::thread_index
#define blockIdx tileops_emulator::block_index
#define blockDim tileops_emulator::block_size
#define gridDim tileops_emulator::grid_size
#define __syncthreads tileops_emulator::barrier
#define __builtin_amdgcn_wavefrontsize() tileops_emulator::kWave
#define __builtin_assume(fact) ((fact) ? void() : tileops_emulator::fail("a vector is misaligned"))
#define __assert_fail(message, ...) tileops_emulator::report(message)

#define VECTORS(name, T)                                                                           \
  struct name##1 { T x; };                                                                         \
  struct name##2 { T x, y; };                                                                      \
  struct name##4 { T x, y, z, w; };                                                                \
  __forceinline__ name##1 make_##name##1(T x) { return {x}; }                                      \
  __forceinline__ name##2 make_##name##2(T x, T y) { return {x, y}; }                              \
  __forceinline__ name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(ushort, unsigned short)
VECTORS(uchar, unsigned char)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
#undef VECTORS

struct half2 {
  _Float16 x, y;
};

struct hip_bfloat16 {
  uint16_t data;

  hip_bfloat16() = default;
  explicit hip_bfloat16(float value) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, value);
    data = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  hip_bfloat16 &operator=(float value) { return *this = hip_bfloat16(value); }
  operator float() const { return __builtin_bit_cast(float, uint32_t(data) << 16); }
};

#define ARITHMETIC(sign)                                                                           \
  inline hip_bfloat16 operator sign(hip_bfloat16 a, hip_bfloat16 b) {                              \
    return hip_bfloat16(float(a) sign float(b));                                                   \
  }
ARITHMETIC(+)
ARITHMETIC(-)
ARITHMETIC(*)
ARITHMETIC(/)
#undef ARITHMETIC

#define HUGE_VALF __builtin_huge_valf()
#define NAN __builtin_nanf("")
extern "C" {
float erff(float), exp2f(float), expf(float), fabsf(float), log2f(float), logf(float);
float roundf(float), sqrtf(float), tanhf(float), log10f(float), log1pf(float), exp10f(float);
float ceilf(float), floorf(float), nearbyintf(float), truncf(float);
float cosf(float), sinf(float), tanf(float), fmodf(float, float), powf(float, float);
double round(double);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }

inline float max(float a, float b) { return a != a || b > a ? b : a; }
inline float min(float a, float b) { return a != a || b < a ? b : a; }
template <typename T> T max(T a, T b) { return b > a ? b : a; }
template <typename T> T min(T a, T b) { return b < a ? b : a; }

template <typename T> T atomicAdd(T *address, T value) {
  const T before = *address;
  *address = before + value;
  return before;
}

inline int atomicExch(int *address, int value) {
  const int before = *address;
  *address = value;
  return before;
}

namespace tileops_emulator {

inline int lane() {
  return (thread_index.x + block_size.x * (thread_index.y + block_size.y * thread_index.z)) % kWave;
}

// From a place in the lane's group of `width`. With none there, a lane keeps its own value.
template <typename T> T shuffle(T value, int place, int width) {
  const int self = lane();
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, place >= 0 && place < width ? self / width * width + place : self);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <bool Bfloat16, typename Operand, typename Sums>
Sums mfma(const Operand &a, const Operand &b, Sums sums, int, int, int) {
  multiply(&a, &b, &sums, Bfloat16);
  return sums;
}

} // namespace tileops_emulator

#define SHUFFLE(name, place)                                                                       \
  template <typename T> T name(T value, int by, int width = tileops_emulator::kWave) {             \
    [[maybe_unused]] const int self = tileops_emulator::lane() % width;                            \
    return tileops_emulator::shuffle(value, place, width);                                         \
  }
SHUFFLE(__shfl, by & (width - 1))
SHUFFLE(__shfl_xor, self ^ by)
SHUFFLE(__shfl_up, self - by)
SHUFFLE(__shfl_down, self + by)
#undef SHUFFLE

#define __builtin_amdgcn_mfma_f32_16x16x16f16 tileops_emulator::mfma<false>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k tileops_emulator::mfma<true>
