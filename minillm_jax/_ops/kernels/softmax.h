// The softmax of one row, and the loss that is made from it.

#pragma once

#include "vectors.h"

// Turns x into weight * softmax(scale * x), and returns log(sum(exp(scale * (x - x[place])))).
float softmax(float* x, Index count, float scale, float weight, Index place) {
  Index whole = count / LANES * LANES;
  Floats last = splat(-INFINITY), total{};
  memcpy(&last, x + whole, 4 * (count - whole));
  Floats peaks = last;
  for (Index i = 0; i < whole; i += LANES) peaks = larger(peaks, load(x + i));
  float peak = peaks[0], chosen = x[place];
  for (int lane = 1; lane < LANES; lane++) peak = std::max(peak, peaks[lane]);
  auto odds = [&](Floats y) { return exp2((y - peak) * (scale * LOG2E)); };
  for (Index start = 0; start < whole; start += 1024) {  // A long sum would lose its small terms.
    Floats part{};
    for (Index i = start; i < std::min(whole, start + 1024); i += LANES) {
      Floats y = odds(load(x + i));
      store(x + i, y), part += y;
    }
    total += part;
  }
  last = odds(last), total += last;
  float sum = sums<1>(&total)[0];
  for (Index i = 0; i < whole; i += LANES) store(x + i, load(x + i) * (weight / sum));
  store(x + whole, last * (weight / sum), count - whole);
  return logf(sum) + scale * (peak - chosen);
}

// Each row's loss. In place of the logits it leaves the gradient of the weighted sum of the losses.
ffi::Error CrossEntropy(ffi::ThreadPool pool, In, IntIn targets, In weights, Out logits,
                        Out losses) {
  auto x = matrix<float>(*logits);
  return parallel(pool, x.rows, [&](Index row) {
    Index target = std::clamp<Index>(targets.typed_data()[row], 0, x.cols - 1);
    float weight = weights.typed_data()[row];
    losses->typed_data()[row] = softmax(x[row], x.cols, 1, weight, target);
    x[row][target] -= weight;
  });
}
