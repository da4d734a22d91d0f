// A 910B's cores and pipes, as far as they decide whether a kernel is safe.
//
// The simulator runs each instruction to its end, and ignores flags. On the chip, pipes run side by
// side and only flags and barriers order them. So every access is checked here against the order
// that the kernel has asked for, whatever order the host happened to take.
#pragma once
#include <cstdint>
#include <functional>

namespace machine {

// Numbered as the simulator numbers them.
enum Pipe { S, V, MTE1, MTE2, MTE3, M, ALL, FIX, PIPES };
enum Space { UB, L1, L0A, L0B, L0C, GM, SPACES };

// `rows` runs of `width` bytes, `pitch` bytes apart. On chip, `begin` is an offset.
struct Span {
  Space space;
  int64_t begin, width, rows = 1, pitch = 0;
  int64_t end() const { return begin + (rows - 1) * pitch + width; }
  bool operator==(const Span &) const = default;
};

// Run `kernel` on each block's cube core and two vector cores, block after block.
void launch(int blocks, const std::function<void()> &kernel);
bool is_cube();
int block();
int vector_core();

// Note a fault unless `ok`. Only the first is kept.
bool require(bool ok, const char *message);
// Start an instruction. The accesses that follow are its own; each says if it is in bounds.
void issue(int pipe, const char *name);
bool access(Span span, bool writes);

void barrier(int pipe);
void set(int from, int to, int id);
void wait(int from, int to, int id);
void set_cross(int pipe, int id);
void wait_cross(int id);

// c += a·b, for dense row-major matrices.
void multiply(float *c, const float *a, const float *b, int m, int n, int k);

}  // namespace machine
