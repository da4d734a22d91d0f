// Takes the place of the simulator's pto/cpu/parallel.hpp. That also runs a tile's rows on one
// thread, but builds a pool's code for every instruction, which is slow to compile.
#define PTO_CPU_PARALLEL_HPP
#define PTO_CPU_VECTORIZE_LOOP
#include <cstddef>

namespace pto::cpu {

void parallel_for_1d(std::size_t begin, std::size_t end, std::size_t /* elements */, auto step) {
  for (auto index = begin; index < end; ++index) step(index);
}

void parallel_for_rows(std::size_t rows, std::size_t columns, auto step) {
  parallel_for_1d(0, rows, rows * columns, step);
}

}  // namespace pto::cpu
