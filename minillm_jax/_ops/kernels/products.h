// Products of two matrices: of many rows for training, and of a few for decoding.

#pragma once

#include "vectors.h"

constexpr Index DEPTH = 512, STRIP = 48, BLOCK = 192;  // What is packed at once stays in L2.

// bfloat16s, two to a lane. Each pair are neighbours along the axis that a product sums over.
struct Pairs {
  Matrix<Bfloat16> of;
  bool down;
  Index rows = down ? ceil_div(of.rows, 2) : of.rows, cols = down ? of.cols : ceil_div(of.cols, 2);

  Floats operator()(Index row, Index col) const {
    if (!down) return load_bytes<Floats>(of[row] + 2 * col, 2 * (of.cols - 2 * col));
    Floats second = 2 * row + 1 < of.rows ? of(2 * row + 1, col) : Floats{};
    return Floats(Bits(of(2 * row, col)) >> 16 | Bits(second));
  }
};

// One side of a product. `down` says that it is summed over its rows, and not over its columns.
template <class T>
struct Side {
  Matrix<T> of;
  bool down;

  Index depth() const { return down ? of.rows : of.cols; }
  Side part(Index start, Index count, Index first, Index depth) const {
    return {down ? of.block(first, start, depth, count) : of.block(start, first, count, depth),
            down};
  }
  template <bool PAIRS>
  auto in_lanes() const {
    if constexpr (PAIRS)
      return Pairs{of, down};
    else
      return of;
  }
  // As the left side. Rows of floats are read where they are.
  template <bool PAIRS>
  Left left() const {
    if constexpr (std::is_same_v<T, float>)
      if (!down) return rows_of(of);
    auto packed = scratch<1>(in_lanes<PAIRS>().rows, in_lanes<PAIRS>().cols);
    copy(packed, in_lanes<PAIRS>());
    return down ? columns_of(packed) : rows_of(packed);
  }
};

template <class T>
Side(Matrix<T>, bool) -> Side<T>;

// out = a b, on one thread. `out` has at most BLOCK columns.
template <class A, class B>
void product_block(Matrix<float> out, Side<A> a, Side<B> b) {
  constexpr bool PAIRS = HAS_PAIRS && sizeof(A) == 2 && sizeof(B) == 2;
  constexpr Index PER_LANE = PAIRS ? 2 : 1;
  Index step = round_up(ceil_div(a.depth(), ceil_div(a.depth(), PER_LANE * DEPTH)), 32);
  for (Index k = 0; k < a.depth(); k += step) {
    Index depth = ceil_div(std::min(step, a.depth() - k), PER_LANE);
    auto panels = scratch<0>(BLOCK / PANEL * depth, PANEL);
    auto panel = [&](Index n) { return panels.block(n / PANEL * depth, 0, depth, PANEL); };
    for (Index n = 0; n < out.cols; n += PANEL) {
      auto right = b.part(n, PANEL, k, step).template in_lanes<PAIRS>();
      b.down ? copy(panel(n), right) : transpose(panel(n), right);
    }
    for (Index m = 0; m < out.rows; m += 2 * STRIP) {
      Left strip = a.part(m, 2 * STRIP, k, step).template left<PAIRS>();
      for (Index n = 0; n < out.cols; n += PANEL) {
        auto to = out.block(m, n, 2 * STRIP, PANEL), padded = scratch<2>(to.rows, to.cols);
        bool ragged = to.cols % LANES;
        if (ragged && k > 0) copy(padded, to);
        multiply<PAIRS>(ragged ? padded : to, strip, panel(n), k > 0);
        if (ragged) copy(to, padded);
      }
    }
  }
}

// `result` is [parts, rows, columns]. Each part sums over its own share of the depth.
ffi::Error Product(ffi::ThreadPool pool, ffi::AnyBuffer left, ffi::AnyBuffer right, Out result,
                   bool left_down, bool right_down) {
  auto out = matrix<float>(*result);
  Index parts = result->dimensions()[0], rows = out.rows / parts, threads = pool.num_threads();
  Index across = ceil_div(out.cols, BLOCK), width = round_up(ceil_div(out.cols, across), PANEL);
  Index down = 1;  // Each block packs its own sides, so take the fewest that keep all threads busy.
  while (parts * across * down < 4 * threads && (parts * across * down) % threads) down++;
  Index height = round_up(ceil_div(rows, down), 12);
  down = ceil_div(rows, height);
  return parallel(pool, parts * down * across, [&](Index task) {
    Index n = task % across * width, m = task / across % down * height, part = task / across / down;
    auto to = out.block(part * rows, 0, rows, out.cols).block(m, n, height, width);
    typed(left, [&](auto a) {
      typed(right, [&](auto b) {
        Side one{a, left_down};
        Side other{b, right_down};
        Index first = one.depth() * part / parts, depth = one.depth() * (part + 1) / parts - first;
        product_block(to, one.part(m, height, first, depth), other.part(n, width, first, depth));
      });
    });
  });
}

// A product of a few rows waits on memory, so the weight is read once, in place.

constexpr int STREAMS = 4;  // Parts of the weight that are read side by side, each from end to end.
constexpr Index AHEAD = 2048;  // Bytes.

// Columns n, n + gap, n + 2 gap and so on of the result.
template <int ROWS, class T>
void spaced_dots(Matrix<float> out, Matrix<float> x, Matrix<T> weight, Index n, Index gap) {
  Floats sum[ROWS * STREAMS] = {};
  const T* row[STREAMS];
  for (int s = 0; s < STREAMS; s++) row[s] = weight[std::min(n + s * gap, weight.rows - 1)];
  auto add = [&](Index k, Index count) {
#pragma GCC unroll 8
    for (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(row[s] + k + AHEAD / sizeof(T));
      Floats w = load(row[s] + k, count);
      for (int m = 0; m < ROWS; m++) sum[m * STREAMS + s] += w * load(x[m] + k, count);
    }
  };
  Index k = 0;
  for (; k + LANES <= x.cols; k += LANES) add(k, LANES);
  if (k < x.cols) add(k, x.cols - k);
  Floats each = sums<ROWS * STREAMS>(sum);
  for (int s = 0; s < STREAMS && n + s * gap < weight.rows; s++)
    for (int m = 0; m < ROWS; m++) out[m][n + s * gap] = each[m * STREAMS + s];
}

// out = x weight^T.
template <class T>
void dots(Matrix<float> out, Matrix<float> x, Matrix<T> weight) {
  constexpr int ROWS = LANES / STREAMS;
  for (Index n = 0, gap = ceil_div(weight.rows, STREAMS); n < gap; n++) {
    Index m = 0;
    for (; m + ROWS <= x.rows; m += ROWS) spaced_dots<ROWS>(out.from(m), x.from(m), weight, n, gap);
    for (; m < x.rows; m++) spaced_dots<1>(out.from(m), x.from(m), weight, n, gap);
  }
}

ffi::Error FewRows(ffi::ThreadPool pool, ffi::AnyBuffer inputs, ffi::AnyBuffer weights,
                   Out result) {
  auto out = matrix<float>(*result), x = scratch<3>(out.rows, inputs.dimensions().back());
  typed(inputs, [&](auto given) { copy(x, given); });
  Index step = std::max(ceil_div(out.cols, 2 * pool.num_threads()), ceil_div(1 << 14, x.cols));
  return parallel(pool, ceil_div(out.cols, step), [&](Index task) {
    typed(weights, [&](auto weight) {
      dots(out.block(0, task * step, x.rows, step), x, weight.block(task * step, 0, step, x.cols));
    });
  });
}
