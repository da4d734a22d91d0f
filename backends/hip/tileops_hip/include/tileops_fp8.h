// PyTorch's float8_e4m3fn, under TileLang's names. TileLang's own type is FNUZ on gfx942, where the
// same bits mean half as much, and gfx90a has no FP8. So every chip converts with plain arithmetic.
#pragma once

struct fp8_e4_t {
  unsigned char bits;

  fp8_e4_t() = default;

  // Rounds to the nearest, ties to even, and saturates at 448.
  TL_DEVICE fp8_e4_t(float value) {
    const unsigned sign = __builtin_bit_cast(unsigned, value) >> 24 & 0x80;
    const float size = __builtin_fminf(__builtin_fabsf(value), 448.0f);
    const unsigned word = __builtin_bit_cast(unsigned, size);
    const unsigned normal = ((word + 0x7ffff + (word >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const unsigned subnormal = (unsigned)__builtin_rintf(size * 512.0f);
    bits = sign | (value != value ? 0x7f : size < 0x1p-6f ? subnormal : normal);
  }

  TL_DEVICE operator float() const {
    const unsigned code = bits & 0x7f;
    const unsigned normal = code == 0x7f ? 0x7fc00000 : (code + ((127 - 7) << 3)) << 20;
    const float size = code < 8 ? code * 0x1p-9f : __builtin_bit_cast(float, normal);
    return bits & 0x80 ? -size : size;
  }
};

struct alignas(4) fp8_e4_4_t {
  fp8_e4_t x, y, z, w;
};

struct alignas(8) fp8_e4_8_t {
  fp8_e4_4_t x, y;
};

struct alignas(16) fp8_e4_16_t {
  fp8_e4_8_t x, y;
};

template <typename... Codes> TL_DEVICE fp8_e4_4_t make_fp8_e4_4_t(Codes... codes) {
  return {codes...};
}

template <typename... Codes> TL_DEVICE fp8_e4_8_t make_fp8_e4_8_t(Codes... codes) {
  return {codes...};
}

template <typename... Codes> TL_DEVICE fp8_e4_16_t make_fp8_e4_16_t(Codes... codes) {
  return {codes...};
}
