// What the CPU's kernels are built from: vectors, one register-tiled product, and threads.
//
// Only the compiler's vector extensions are used, so this builds for any CPU. No sum depends on how
// work is dealt out, so results are the same on any number of threads.

#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using IntIn = ffi::Buffer<ffi::S32>;
using Out = ffi::ResultBuffer<ffi::F32>;

#if defined(__AVX512F__)
constexpr int LANES = 16, VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, VECTORS = 2;
#else
constexpr int LANES = 4, VECTORS = 2;
#endif
constexpr int PANEL = LANES * VECTORS;  // Columns whose sums, for six rows, fill the registers.

using Index = int64_t;
using Bfloat16 = uint16_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = Bfloat16 __attribute__((vector_size(2 * LANES)));
using EachLane = std::make_index_sequence<LANES>;

inline Index ceil_div(Index size, Index part) { return (size + part - 1) / part; }
inline Index round_up(Index size, Index part) { return ceil_div(size, part) * part; }
inline Floats splat(float x) { return x - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// A vector's worth of bytes, or fewer and then zeros.
template <class Vector>
inline Vector load_bytes(const void* from, Index bytes) {
  Vector whole, part{};
  if (bytes < Index(sizeof whole)) return memcpy(&part, from, bytes), part;
  return memcpy(&whole, from, sizeof whole), whole;
}
inline Floats load(const float* from, Index count = LANES) {
  return load_bytes<Floats>(from, 4 * count);
}
template <size_t... LANE>
inline Floats widened(Halves x, std::index_sequence<LANE...>) {
  return Floats(Bits{x[LANE]...} << 16);
}
inline Floats load(const Bfloat16* from, Index count = LANES) {
  return widened(load_bytes<Halves>(from, 2 * count), EachLane{});
}
inline void store(float* to, Floats x, Index count = LANES) {
  if (count >= LANES) return void(memcpy(to, &x, sizeof x));
  Floats part = x;
  memcpy(to, &part, 4 * count);
}

constexpr float LOG2E = 1.4426950408889634f;

// 2 to the power of x <= 0, within an ulp or two. It gives 0 for -inf, and NaN for NaN.
inline Floats exp2(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // Adding it leaves the exponent in the lowest bits.
  x = larger(splat(-127), x);
  Floats whole = x + ROUNDER, rest = x - (whole - ROUNDER), power = splat(1.5353362e-4f);
  for (float term : {1.3398874e-3f, 9.618437e-3f, 5.550332e-2f, 0.24022648f, 0.6931472f, 1.f})
    power = power * rest + term;
  return power * Floats(Bits(whole) << 23);
}

// One half of each vector, their lanes taken in turn.
template <int START, size_t... LANE>
inline Floats zip(Floats a, Floats b, std::index_sequence<LANE...>) {
  return Floats{(LANE % 2 ? b : a)[START + LANE / 2]...};
}
inline Floats zip_low(Floats a, Floats b) { return zip<0>(a, b, EachLane{}); }
inline Floats zip_high(Floats a, Floats b) { return zip<LANES / 2>(a, b, EachLane{}); }

// Lane i gets the sum of the lanes of x[i].
template <int COUNT>
inline Floats sums(Floats* x) {
  for (int half = LANES / 2; half; half /= 2)
    for (int i = 0; i < std::min(half, COUNT); i++) {
      Floats other = i + half < COUNT ? x[i + half] : Floats{};
      x[i] = zip_low(x[i], other) + zip_high(x[i], other);
    }
  return x[0];
}

template <class T>
struct Matrix {
  T* data;
  Index rows, cols, stride;

  T* operator[](Index row) const { return data + row * stride; }
  Floats operator()(Index row, Index col) const { return load((*this)[row] + col, cols - col); }
  Matrix from(Index row) const { return block(row, 0, rows, cols); }
  Matrix block(Index row, Index col, Index height, Index width) const {
    return {(*this)[row] + col, std::min(height, rows - row), std::min(width, cols - col), stride};
  }
};

// A buffer's last axis as the columns, and all the others as the rows.
template <class T, class Buffer>
Matrix<T> matrix(const Buffer& x) {
  Index cols = x.dimensions().back();
  return {static_cast<T*>(x.untyped_data()), Index(x.element_count()) / cols, cols, cols};
}

// Calls `use` with a buffer of float32 or bfloat16 as a matrix of that type.
template <class Use>
auto typed(const ffi::AnyBuffer& x, Use use) {
  return x.element_type() == ffi::BF16 ? use(matrix<Bfloat16>(x)) : use(matrix<float>(x));
}

// This thread's own memory, kept from call to call. Its rows are whole vectors.
template <int SLOT>
Matrix<float> scratch(Index rows, Index cols) {
  thread_local std::vector<Floats> memory;
  Index vectors = ceil_div(cols, LANES);
  memory.resize(std::max<Index>(memory.size(), rows * vectors));
  return {reinterpret_cast<float*>(memory.data()), rows, cols, vectors * LANES};
}

inline Matrix<float> zeroed(Matrix<float> x) {
  for (Index row = 0; row < x.rows; row++) std::fill_n(x[row], x.cols, 0.f);
  return x;
}

// `from` is a Matrix, or reads like one.
template <class Source>
void copy(Matrix<float> to, Source from) {
  for (Index row = 0; row < from.rows; row++)
    for (Index col = 0; col < from.cols; col += LANES)
      store(to[row] + col, from(row, col), to.cols - col);
}

template <class Source>
void transpose(Matrix<float> to, Source from) {
  for (Index row = 0; row < from.rows; row += LANES)
    for (Index col = 0; col < from.cols; col += LANES) {
      Floats x[LANES], zipped[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) x[i] = from(std::min(row + i, from.rows - 1), col);
#pragma GCC unroll 4
      for (int round = 1; round < LANES; round *= 2) {
        for (int i = 0; i < LANES / 2; i++) {
          zipped[2 * i] = zip_low(x[i], x[i + LANES / 2]);
          zipped[2 * i + 1] = zip_high(x[i], x[i + LANES / 2]);
        }
        for (int i = 0; i < LANES; i++) x[i] = zipped[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++)
        if (col + i < from.cols) store(to[col + i] + row, x[i], to.cols - row);
    }
}

#ifdef __AVX512BF16__
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#endif

// With PAIRS, each lane of a and b holds two bfloat16s, and both products are added.
template <bool PAIRS>
inline Floats multiply_add(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
  if constexpr (PAIRS) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return sum + a * b;
}

// The left side of a product, which is read in place whichever way round it lies.
struct Left {
  const float* data;
  Index row_stride, depth_stride;
};
inline Left rows_of(Matrix<float> x) { return {x.data, x.stride, 1}; }
inline Left columns_of(Matrix<float> x) { return {x.data, 1, x.stride}; }

template <int ROWS, int WIDTH, bool PAIRS>
inline void tile(float* out, Index stride, Left a, Matrix<float> b, bool adding) {
  Floats sum[ROWS][WIDTH] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < b.rows; k++) {
    Floats right[WIDTH];
    for (int n = 0; n < WIDTH; n++) right[n] = load(b[k] + n * LANES);
    for (int m = 0; m < ROWS; m++) {
      Floats left = splat(a.data[m * a.row_stride + k * a.depth_stride]);
      for (int n = 0; n < WIDTH; n++) sum[m][n] = multiply_add<PAIRS>(sum[m][n], left, right[n]);
    }
  }
#pragma GCC unroll 12
  for (int m = 0; m < ROWS; m++)
    for (int n = 0; n < WIDTH; n++) {
      float* to = out + m * stride + n * LANES;
      store(to, adding ? load(to) + sum[m][n] : sum[m][n]);
    }
}

// out = a b, or with `adding` out += a b. It writes whole vectors, so `out` must have room for
// them.
template <bool PAIRS = false, int WIDTH = VECTORS>
void multiply(Matrix<float> out, Left a, Matrix<float> b, bool adding) {
  constexpr int ROWS = WIDTH == VECTORS ? 6 : 12;
  Index col = 0;
  for (; col + (WIDTH - 1) * LANES < out.cols; col += WIDTH * LANES) {
    Matrix<float> panel = b.block(0, col, b.rows, PANEL);
    auto from = [&](Index m) {
      return Left{a.data + m * a.row_stride, a.row_stride, a.depth_stride};
    };
    Index m = 0;
    for (; m + ROWS <= out.rows && out.rows - m != 8; m += ROWS)
      tile<ROWS, WIDTH, PAIRS>(out[m] + col, out.stride, from(m), panel, adding);
    for (; m + 4 <= out.rows; m += 4)
      tile<4, WIDTH, PAIRS>(out[m] + col, out.stride, from(m), panel, adding);
    for (; m < out.rows; m++)
      tile<1, WIDTH, PAIRS>(out[m] + col, out.stride, from(m), panel, adding);
  }
  if constexpr (WIDTH > 1)
    if (col < out.cols)
      multiply<PAIRS, WIDTH / 2>(out.block(0, col, out.rows, PANEL), a,
                                 b.block(0, col, b.rows, PANEL), adding);
}

// task(0) to task(count - 1), on XLA's threads. The caller works too, so a busy pool cannot block
// it.
template <class Task>
ffi::Error parallel(ffi::ThreadPool& pool, Index count, const Task& task) {
  struct Progress {
    std::atomic<Index> taken{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();  // A helper may wake after this has returned.
  auto work = [progress, count, &task] {
    for (Index i; (i = progress->taken++) < count; progress->done++) task(i);
  };
  for (Index helper = 1; helper < std::min(count, pool.num_threads()); helper++)
    pool.Schedule([work] { work(); });
  work();
  while (progress->done < count) std::this_thread::yield();
  return ffi::Error::Success();
}
