// The products of a mixture of experts, in which each group of rows has a weight of its own.

#pragma once

#include "products.h"

constexpr Index FEW_ROWS = 8;  // Up to this many, packing an expert would take longer than reading it.

// The rows of `left` are in groups of these `sizes`. If `right` is a stack, each group is multiplied
// by its own matrix. Otherwise `right` has the same rows, and each group's sum over them is one
// matrix of the result: the stack's gradient.
ffi::Error GroupedProduct(ffi::ThreadPool pool, ffi::AnyBuffer left, ffi::AnyBuffer right,
                          IntIn sizes, Out result, bool right_down) {
  auto out = matrix<float>(*result);
  bool is_gradient = result->dimensions().size() == 3;
  Index groups = sizes.element_count(), rows = left.dimensions()[0];
  std::vector<Index> starts(groups + 1), largest_first(groups);
  for (Index group = 0; group < groups; group++) {
    starts[group + 1] = std::clamp(starts[group] + sizes.typed_data()[group], starts[group], rows);
    largest_first[group] = group;  // So that the threads finish together.
  }
  auto size = [&](Index group) { return starts[group + 1] - starts[group]; };
  std::sort(largest_first.begin(), largest_first.end(),
            [&](Index one, Index other) { return size(one) > size(other); });
  Index across = ceil_div(out.cols, BLOCK), width = round_up(ceil_div(out.cols, across), PANEL);
  return parallel(pool, groups * across, [&](Index task) {
    Index group = largest_first[task / across], n = task % across * width, count = size(group);
    auto of_rows = [&](auto x) { return x.block(starts[group], 0, count, x.cols); };
    auto of_stack = [&](auto x) {
      return x.block(group * (x.rows / groups), 0, x.rows / groups, x.cols);
    };
    auto to = (is_gradient ? of_stack(out) : of_rows(out)).block(0, n, out.rows, width);
    if (!count) return void(zeroed(to));
    typed(left, [&](auto a) {
      typed(right, [&](auto b) {
        Side one{of_rows(a), is_gradient};
        auto other = Side{is_gradient ? of_rows(b) : of_stack(b), right_down};
        other = other.part(n, width, 0, other.depth());
        if (right_down || count > FEW_ROWS) return product_block(to, one, other);
        auto x = scratch<3>(count, a.cols);
        copy(x, one.of);
        dots(to, x, other.of);
      });
    });
  });
}
