// Attention. A panel of positions lies in the lanes, and meets the others a strip at a time.

#pragma once

#include "products.h"
#include "softmax.h"

// One head of one sequence, out of [..., time, heads, dim].
template <class Buffer>
Matrix<float> head_of(const Buffer& x, Index sequence, Index head) {
  auto shape = x.dimensions().last(3);
  Index time = shape[0], heads = shape[1], dim = shape[2];
  return {x.typed_data() + (sequence * time * heads + head) * dim, time, dim, heads * dim};
}

// Which positions the panel at `start` meets: those of its segments, so far before or after it.
struct Reach {
  const int32_t* segments;
  Index start, before, after, first, end;
  int32_t lowest, highest;
  Ints places[VECTORS], own[VECTORS];

  Reach(const int32_t* segments, Index time, Index start, Index before, Index after)
      : segments(segments), start(start), before(before), after(after) {
    Index stop = std::min(time, start + PANEL);
    for (int i = 0; i < PANEL; i++) {
      places[i / LANES][i % LANES] = start + i;
      own[i / LANES][i % LANES] = segments[std::min(start + i, time - 1)];
    }
    lowest = *std::min_element(segments + start, segments + stop);
    highest = *std::max_element(segments + start, segments + stop);
    first = std::max<Index>(0, start - before), end = std::min(time, stop + after);
    while (segments[first] < lowest || segments[first] > highest) first++;
    while (segments[end - 1] < lowest || segments[end - 1] > highest) end--;
  }

  // The scores have a row for each position from `at` on.
  void mask(Matrix<float> scores, Index at) const {
    for (Index row = 0; row < scores.rows; row++, at++) {
      bool is_near = at >= start + PANEL - 1 - before && at <= start + after;
      if (is_near && segments[at] == lowest && lowest == highest) continue;
      for (int n = 0; n < VECTORS; n++) {
        Ints ahead = int32_t(at) - places[n];
        Ints seen =
            (ahead >= -int32_t(before)) & (ahead <= int32_t(after)) & (own[n] == segments[at]);
        store(scores[row] + n * LANES, seen ? load(scores[row] + n * LANES) : splat(-INFINITY));
      }
    }
  }
};

// Queries are in the lanes, so the softmax needs no sum across lanes.
ffi::Error Attention(ffi::ThreadPool pool, In q, In k, In v, IntIn segments, Out out,
                     Out log_totals, Index before, Index after) {
  auto shape = q.dimensions();
  Index time = shape[1], heads = shape[2], dim = shape[3], group = heads / k.dimensions()[2];
  Index panels = ceil_div(time, PANEL);
  float scale = LOG2E / sqrtf(dim);
  return parallel(pool, shape[0] * heads * panels, [&](Index task) {
    Index start = (panels - 1 - task % panels) * PANEL;  // The longest go first.
    Index head = task / panels % heads, sequence = task / panels / heads;
    auto keys = head_of(k, sequence, head / group), values = head_of(v, sequence, head / group);
    auto queries = scratch<0>(dim, PANEL), mixed = zeroed(scratch<1>(dim, PANEL));
    transpose(queries, head_of(q, sequence, head).block(start, 0, PANEL, dim));
    Reach reach(segments.typed_data() + sequence * time, time, start, before, after);
    Floats peak[VECTORS], total[VECTORS] = {};
    std::fill_n(peak, VECTORS, splat(-3e38f));  // Finite, or a strip that is all masked gives NaN.
    for (Index at = reach.first; at < reach.end; at += 2 * STRIP) {
      auto scores = scratch<2>(std::min(2 * STRIP, reach.end - at), PANEL);
      multiply(scores, rows_of(keys.block(at, 0, scores.rows, dim)), queries, false);
      reach.mask(scores, at);
      Floats top[VECTORS], sum[VECTORS] = {};
      std::copy_n(peak, VECTORS, top);
      for (Index row = 0; row < scores.rows; row++)
        for (int n = 0; n < VECTORS; n++) top[n] = larger(top[n], load(scores[row] + n * LANES));
      for (Index row = 0; row < scores.rows; row++)
        for (int n = 0; n < VECTORS; n++) {
          Floats odds = exp2((load(scores[row] + n * LANES) - top[n]) * scale);
          store(scores[row] + n * LANES, odds), sum[n] += odds;
        }
      for (int n = 0; n < VECTORS; n++) {
        Floats shrink = exp2((peak[n] - top[n]) * scale);
        peak[n] = top[n], total[n] = total[n] * shrink + sum[n];
        for (Index d = 0; d < dim; d++) store(mixed[d] + n * LANES, mixed(d, n * LANES) * shrink);
      }
      multiply(mixed, columns_of(values.block(at, 0, scores.rows, dim)), scores, true);
    }
    for (Index d = 0; d < dim; d++)
      for (int n = 0; n < VECTORS; n++) store(mixed[d] + n * LANES, mixed(d, n * LANES) / total[n]);
    auto to = head_of(*out, sequence, head).block(start, 0, PANEL, dim);
    transpose(to, mixed.block(0, 0, dim, to.rows));
    for (Index i = 0; i < to.rows; i++) {
      float* kept = head_of(*log_totals, sequence, head)[start + i];
      kept[0] = peak[i / LANES][i % LANES], kept[1] = log2f(total[i / LANES][i % LANES]);
    }
  });
}

// Keys are in the lanes. Each query head has a gradient of its own for the keys and the values.
// `d_q` is [parts, batch, time, heads, dim], and the parts take the panels of keys in turn.
ffi::Error AttentionGradients(ffi::ThreadPool pool, In q, In k, In v, IntIn segments, In out,
                              In log_totals, In d_out, Out d_q, Out d_k, Out d_v, Index before,
                              Index after) {
  auto shape = d_q->dimensions();
  Index parts = shape[0], batch = shape[1], time = shape[2], heads = shape[3], dim = shape[4];
  Index group = heads / k.dimensions()[2];
  float scale = 1 / sqrtf(dim);
  return parallel(pool, parts * batch * heads, [&](Index task) {
    Index head = task % heads, sequence = task / heads % batch, part = task / heads / batch;
    auto queries = scratch<3>(time, dim), d_mixed = scratch<4>(time, dim);
    auto d_queries = zeroed(scratch<5>(time, dim)), kept = head_of(log_totals, sequence, head);
    copy(queries, head_of(q, sequence, head)), copy(d_mixed, head_of(d_out, sequence, head));
    float* baseline = scratch<6>(1, time).data;
    for (Index at = 0; at < time; at++) {
      Floats sum{};
      for (Index d = 0; d < dim; d += LANES)
        sum += d_mixed(at, d) * head_of(out, sequence, head)(at, d);
      baseline[at] = sums<1>(&sum)[0];
    }
    for (Index start = part * PANEL; start < time; start += parts * PANEL) {
      auto panel = [&](auto& x, Index of) {
        return head_of(x, sequence, of).block(start, 0, PANEL, dim);
      };
      auto four = scratch<0>(4 * dim, PANEL), key_rows = scratch<1>(panel(k, 0).rows, dim);
      auto keys = four.block(0, 0, dim, PANEL), d_keys = zeroed(four.block(dim, 0, dim, PANEL));
      auto values = four.block(2 * dim, 0, dim, PANEL),
           d_values = zeroed(four.block(3 * dim, 0, dim, PANEL));
      transpose(keys, panel(k, head / group)), transpose(values, panel(v, head / group));
      copy(key_rows, panel(k, head / group));
      Reach reach(segments.typed_data() + sequence * time, time, start, after, before);
      for (Index at = reach.first; at < reach.end; at += STRIP) {
        Index rows = std::min(STRIP, reach.end - at);
        auto odds = scratch<2>(rows, PANEL), d_scores = scratch<7>(rows, PANEL);
        auto strip = [&](Matrix<float> x) { return x.block(at, 0, rows, dim); };
        multiply(odds, rows_of(strip(queries)), keys, false);
        multiply(d_scores, rows_of(strip(d_mixed)), values, false);
        reach.mask(odds, at);
        for (Index row = 0; row < rows; row++) {
          float peak = kept[at + row][0], log_total = kept[at + row][1], usual = baseline[at + row];
          for (int col = 0; col < PANEL; col += LANES) {
            Floats share = exp2((load(odds[row] + col) - peak) * (scale * LOG2E) - log_total);
            store(odds[row] + col, share);
            store(d_scores[row] + col, share * scale * (load(d_scores[row] + col) - usual));
          }
        }
        multiply(d_values, columns_of(strip(d_mixed)), odds, true);
        multiply(d_keys, columns_of(strip(queries)), d_scores, true);
        multiply(strip(d_queries), rows_of(d_scores), key_rows, true);
      }
      transpose(panel(*d_k, head), d_keys.block(0, 0, dim, key_rows.rows));
      transpose(panel(*d_v, head), d_values.block(0, 0, dim, key_rows.rows));
    }
    copy(head_of(*d_q, part * batch + sequence, head), d_queries);
  });
}

// One new token a row. Its key and value go into the cache, in place, and it attends to that.
ffi::Error CachedAttention(ffi::ThreadPool pool, In q, ffi::AnyBuffer k, ffi::AnyBuffer v,
                           ffi::AnyBuffer, ffi::AnyBuffer, IntIn place, ffi::Buffer<ffi::PRED> mask,
                           Out out, ffi::Result<ffi::AnyBuffer> keys,
                           ffi::Result<ffi::AnyBuffer> values) {
  auto shape = keys->dimensions();
  Index kv_heads = shape[1], capacity = shape[2], dim = shape[3],
        group = q.dimensions()[2] / kv_heads;
  Index slot = std::clamp<Index>(*place.typed_data(), 0, capacity - 1);
  return parallel(pool, shape[0] * kv_heads, [&](Index task) {
    const bool* seen = mask.typed_data() + task / kv_heads * capacity;
    Index first = std::find(seen, seen + slot, true) - seen, count = slot + 1 - first;
    typed(*keys, [&](auto all_keys) {
      using T = std::remove_pointer_t<decltype(all_keys.data)>;
      auto written = [&](Matrix<T> cache, const ffi::AnyBuffer& fresh) {
        std::copy_n(matrix<T>(fresh)[task], dim, cache[task * capacity + slot]);
        return cache.block(task * capacity + first, 0, count, dim);
      };
      auto own = [&](auto& x) { return matrix<float>(x).block(task * group, 0, group, dim); };
      auto scores = scratch<4>(group, count);
      dots(scores, own(q), written(all_keys, k));
      for (Index row = 0; row < group; row++) softmax(scores[row], count, 1 / sqrtf(dim), 1, 0);
      Side<T> held{written(matrix<T>(*values), v), true};
      for (Index d = 0; d < dim; d += BLOCK)
        product_block(own(*out).block(0, d, group, BLOCK), Side<float>{scores, false},
                      held.part(d, BLOCK, 0, count));
    });
  });
}
