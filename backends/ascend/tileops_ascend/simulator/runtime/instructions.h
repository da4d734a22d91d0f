// Put in front of a generated kernel: each instruction reports to machine.h, and then runs.
//
// Most run as the simulator has them. Copies and the matrix product are written here, because its
// loads clear memory that the chip leaves alone, it cannot round a result on the way out of L0C,
// and its product is too slow for a test suite. So are comparisons, which it has only in part.
#include "no_format.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "machine.h"
#include "one_thread.h"

#include <pto/pto-inst.hpp>

#undef set_flag
#undef wait_flag
#define set_flag machine::set
#define wait_flag machine::wait
#define pipe_barrier machine::barrier
#define wait_flag_dev machine::wait_cross
#define get_block_idx pto::start_core
#define get_subblockid machine::vector_core

inline void ffts_cross_core_sync(int pipe, uint64_t config) {
  machine::require((config >> 4 & 3) == 2, "only a cube and its own vector cores can signal");
  machine::set_cross(pipe, config >> 8 & 15);
}
inline void set_ffts_base_addr(uint64_t) {}
inline void rtGetC2cCtrlAddr(uint64_t *, uint32_t *) {}
void set_intra_block(int, int);  // Named by templates for a later chip.
void wait_intra_block(int, int);

namespace pto {

inline char *base_of(machine::Space space) {
  auto &memory = NPUMemoryModel::Instance();
  char *const bases[] = {memory.GetUBBase(), memory.GetL1Base(), memory.GetL0ABase(),
                         memory.GetL0BBase(), memory.GetL0CBase()};
  return bases[space];
}

// A core's memory starts as NaN, so that reading what was never written shows.
inline int64_t start_core() {
  for (auto space : {machine::UB, machine::L1, machine::L0A, machine::L0B, machine::L0C}) {
    memset(base_of(space), 0xff, NPUMemoryModel::Instance().GetSizes()[space]);
  }
  return machine::block();
}

template <class T>
constexpr machine::Space space_of = T::Loc == TileType::Vec    ? machine::UB
                                    : T::Loc == TileType::Mat  ? machine::L1
                                    : T::Loc == TileType::Left ? machine::L0A
                                    : T::Loc == TileType::Acc  ? machine::L0C
                                                               : machine::L0B;

template <class T>
bool touch(T &operand, bool writes) {
  if constexpr (is_tile_data_v<T>) {
    constexpr bool by_rows = T::Loc == TileType::Vec && T::isRowMajor;
    const int64_t count = by_rows ? operand.GetValidRow() * T::Cols : T::Numel;
    const int64_t begin = reinterpret_cast<char *>(operand.data()) - base_of(space_of<T>);
    return machine::access({space_of<T>, begin, count * int(sizeof(typename T::DType))}, writes);
  } else if constexpr (is_global_data_v<T>) {
    constexpr int64_t size = sizeof(typename T::DType);
    const int64_t rows = operand.GetShape(3), columns = operand.GetShape(4);
    const int64_t pitch = operand.GetStride(3), begin = reinterpret_cast<int64_t>(operand.data());
    return machine::require(rows > 0 && columns > 0, "a copy is empty") &&
           machine::require(pitch >= columns, "a copy's rows overlap") &&
           machine::access({machine::GM, begin, columns * size, rows, pitch * size}, writes);
  }
  return true;
}

template <class Result, class... Operands>
bool issue(int pipe, const char *name, Result &result, Operands &...operands) {
  machine::issue(pipe, name);
  return (touch(operands, false) && ... && touch(result, true));
}

template <class T>
constexpr bool has_bfloat16 = requires { requires std::same_as<typename T::DType, bfloat16_t>; };

#define CHECKED(NAME, PIPE, ARITHMETIC)                                                       \
  template <class Result, class... Operands>                                                  \
  [[gnu::noinline]] void checked_##NAME(Result &result, Operands &&...operands) {             \
    static_assert(!ARITHMETIC || !has_bfloat16<Result>, "the 910B has no such instruction");  \
    if (issue(machine::PIPE, #NAME, result, operands...)) NAME(result, operands...);          \
  }
#define VECTOR(NAME) CHECKED(NAME, V, true)
VECTOR(TABS) VECTOR(TADD) VECTOR(TADDS) VECTOR(TCOLEXPAND) VECTOR(TDIV) VECTOR(TEXP)
VECTOR(TGATHER) VECTOR(TLOG) VECTOR(TMAX) VECTOR(TMAXS) VECTOR(TMINS) VECTOR(TMIN) VECTOR(TMUL)
VECTOR(TMULS) VECTOR(TROWEXPAND) VECTOR(TROWEXPANDDIV) VECTOR(TROWEXPANDMUL)
VECTOR(TROWEXPANDSUB) VECTOR(TROWMAX) VECTOR(TROWSUM) VECTOR(TSHLS) VECTOR(TSHRS) VECTOR(TSQRT)
VECTOR(TSUB)
CHECKED(TCVT, V, false) CHECKED(TEXPANDS, V, false) CHECKED(TFILLPAD_INPLACE, V, false)
CHECKED(TMOV, V, false) CHECKED(TEXTRACT, MTE1, false)

template <class Tile>
void store_scalar(Tile &tile, int64_t index, typename Tile::DType value) {
  machine::require(0 <= index && index < Tile::Numel, "a scalar store misses its tile");
  if (issue(machine::S, "a scalar store", tile)) tile.SetValue(index, value);
}

template <class Tile>
typename Tile::DType load_scalar(Tile &tile, int64_t index) {
  if (!machine::require(0 <= index && index < Tile::Numel, "a scalar load misses its tile")) return 0;
  machine::issue(machine::S, "a scalar load");
  return touch(tile, false) ? tile.GetValue(index) : 0;
}

template <class Operand>
float element(Operand &operand, int index) {
  if constexpr (is_tile_data_v<Operand>) return operand.data()[index];
  else return operand;
}

template <class Mask, class Tile>
[[gnu::noinline]] void checked_TCMP(Mask &mask, Tile &a, auto &&b, CmpMode mode) {
  static_assert(Tile::Rows == 1 && Tile::Cols % 64 == 0 && Mask::Cols * 8 >= Tile::Cols);
  machine::require(mode != CmpMode::NE && mode != CmpMode::LE, "that relation is not simulated");
  if (!issue(machine::V, "TCMP", mask, a, b)) return;
  std::fill_n(mask.data(), Tile::Cols / 8, 0);
  for (int i = 0; i < Tile::Cols; ++i) {
    const float x = a.data()[i], y = element(b, i);
    const bool holds = mode == CmpMode::EQ   ? x == y
                       : mode == CmpMode::GE ? x >= y
                       : mode == CmpMode::GT ? x > y
                                             : x < y;
    mask.data()[i / 8] |= holds << i % 8;
  }
}

template <class Tile>
[[gnu::noinline]] void checked_TSEL(Tile &out, auto &mask, Tile &yes, auto &&no, auto &scratch) {
  static_assert(Tile::Rows == 1);
  if (!issue(machine::V, "TSEL", out, mask, yes, no) || !touch(scratch, true)) return;
  for (int i = 0; i < Tile::Cols; ++i) {
    out.data()[i] = mask.data()[i / 8] >> i % 8 & 1 ? yes.data()[i] : element(no, i);
  }
}

// As on the chip, the number goes through the scratch.
void checked_TSELS(auto &out, auto &mask, auto &yes, auto &scratch, float no) {
  issue(machine::S, "TSELS", scratch);
  checked_TSEL(out, mask, yes, no, scratch);
}

template <class Tile, class Global>
[[gnu::noinline]] void checked_TLOAD(Tile &tile, Global &global) {
  const int64_t rows = global.GetShape(3), columns = global.GetShape(4), pitch = global.GetStride(3);
  machine::require(Tile::Loc == TileType::Vec || pitch < 65536, "L1 takes no such pitch");
  if (!machine::require(rows <= Tile::Rows && columns <= Tile::Cols, "a copy overflows its tile") ||
      !issue(machine::MTE2, "TLOAD", tile, global)) {
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      tile.data()[GetTileElementOffset<Tile>(r, c)] = global.data()[r * pitch + c];
    }
  }
}

template <class Tile = void, class Global = void, auto... modes>
[[gnu::noinline]] void checked_TSTORE(auto &global, auto &tile) {
  using Source = std::remove_reference_t<decltype(tile)>;
  using Element = std::remove_reference_t<decltype(*global.data())>;
  static_assert(((int(modes) == 0) && ...), "atomic and ReLU stores are not simulated");
  const int pipe = Source::Loc == TileType::Acc ? machine::FIX : machine::MTE3;
  const int64_t rows = global.GetShape(3), columns = global.GetShape(4), pitch = global.GetStride(3);
  if (!issue(pipe, "TSTORE", global, tile)) return;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      global.data()[r * pitch + c] = Element(tile.data()[GetTileElementOffset<Source>(r, c)]);
    }
  }
}

template <class Tile>
std::vector<float> dense(Tile &tile) {
  std::vector<float> values(Tile::Numel);
  for (int r = 0; r < Tile::Rows; ++r) {
    for (int c = 0; c < Tile::Cols; ++c) {
      values[r * Tile::Cols + c] = tile.data()[GetTileElementOffset<Tile>(r, c)];
    }
  }
  return values;
}

template <class Acc, class Left, class Right>
[[gnu::noinline]] void multiply(Acc &c, Left &a, Right &b, bool accumulate) {
  CheckMadValid<Acc, Left, Right>();
  if (!issue(machine::M, "TMATMUL", c, a, b)) return;
  std::vector<float> sums(Acc::Numel);
  machine::multiply(sums.data(), dense(a).data(), dense(b).data(), Acc::Rows, Acc::Cols, Left::Cols);
  for (int r = 0; r < Acc::Rows; ++r) {
    for (int n = 0; n < Acc::Cols; ++n) {
      float &total = c.data()[GetTileElementOffset<Acc>(r, n)];
      total = (accumulate ? total : 0) + sums[r * Acc::Cols + n];
    }
  }
}

void checked_TMATMUL(auto &c, auto &a, auto &b) { multiply(c, a, b, false); }
void checked_TMATMUL_ACC(auto &c, auto &, auto &a, auto &b) { multiply(c, a, b, true); }

}  // namespace pto

#define TABS checked_TABS
#define TADD checked_TADD
#define TADDS checked_TADDS
#define TCMP checked_TCMP
#define TCMPS checked_TCMP
#define TCOLEXPAND checked_TCOLEXPAND
#define TCVT checked_TCVT
#define TDIV checked_TDIV
#define TEXP checked_TEXP
#define TEXPANDS checked_TEXPANDS
#define TEXTRACT checked_TEXTRACT
#define TFILLPAD_INPLACE checked_TFILLPAD_INPLACE
#define TGATHER checked_TGATHER
#define TLOAD checked_TLOAD
#define TLOG checked_TLOG
#define TMATMUL checked_TMATMUL
#define TMATMUL_ACC checked_TMATMUL_ACC
#define TMAX checked_TMAX
#define TMAXS checked_TMAXS
#define TMIN checked_TMIN
#define TMINS checked_TMINS
#define TMOV checked_TMOV
#define TMUL checked_TMUL
#define TMULS checked_TMULS
#define TROWEXPAND checked_TROWEXPAND
#define TROWEXPANDDIV checked_TROWEXPANDDIV
#define TROWEXPANDMUL checked_TROWEXPANDMUL
#define TROWEXPANDSUB checked_TROWEXPANDSUB
#define TROWMAX checked_TROWMAX
#define TROWSUM checked_TROWSUM
#define TSEL checked_TSEL
#define TSELS checked_TSELS
#define TSHLS checked_TSHLS
#define TSHRS checked_TSHRS
#define TSQRT checked_TSQRT
#define TSTORE checked_TSTORE
#define TSUB checked_TSUB

#define __CCE_AICORE__ 220
#include "tl_templates/pto/common.h"
