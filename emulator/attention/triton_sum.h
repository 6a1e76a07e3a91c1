// The order in which Triton's tl.sum adds the weighted parts of a merge. It follows from the layout
// that the compiler gives a block of [parts, columns] on a number of warps.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "emulator/attention/recipe.h"

namespace lastbit {

struct WeightedRow {
  std::span<const float> values;  // Empty for zeros.
  float weight = 0;
};

class TritonReduction {
 public:
  TritonReduction(const Recipe& recipe, int64_t parts, int64_t columns);

  void AddRows(std::span<const WeightedRow> rows, std::span<float> sums) const;

  // Of rows with one value each. Where a lane fuses its own product into the butterfly's first
  // step, the two halves of the lanes end with different totals.
  std::array<float, 2> AddNumbers(std::span<const WeightedRow> numbers) const;

  // Which of those the thread has that divides `column`.
  int TotalFor(int64_t column) const;

 private:
  // Runs of neighbouring parts are dealt out to the lanes of a warp, and then to the warps.
  struct Layout {
    int64_t lanes = 1;
    int64_t warps = 1;
    int64_t run = 1;
  };
  using Row = std::vector<float>;

  Row Add(std::span<const WeightedRow> rows, Layout layout, size_t width, bool upper_half) const;

  MergeFusion fusion_;
  int64_t parts_;         // A power of two.
  int64_t run_;           // The neighbouring columns of one thread.
  int64_t column_lanes_;  // The lanes of a warp that hold different columns.
  Layout of_rows_;
  Layout of_numbers_;
};

}  // namespace lastbit
