#include "emulator/attention/triton_sum.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "emulator/attention/softmax_steps.h"
#include "numerics/array_math.h"

namespace lastbit {
namespace {

constexpr int64_t kWarpLanes = 32;

int64_t PaddedToBlock(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

}  // namespace

TritonReduction::TritonReduction(const Recipe& recipe, int64_t parts, int64_t columns)
    : fusion_(recipe.merge_fusion), parts_(PaddedToBlock(parts)) {
  constexpr int64_t kWidestLoad = 4;
  const int64_t warps = recipe.merge_warps;
  columns = PaddedToBlock(columns);
  // Threads are spent on the columns first, and those that are left over on the parts.
  run_ = std::clamp<int64_t>(parts_ * columns / (kWarpLanes * warps), 1,
                             std::min(kWidestLoad, columns));
  column_lanes_ = std::min(kWarpLanes, columns / run_);
  const int64_t column_warps = std::min(warps, columns / run_ / column_lanes_);
  of_rows_.lanes = std::min(kWarpLanes / column_lanes_, parts_);
  of_rows_.warps = std::min(warps / column_warps, parts_ / of_rows_.lanes);
  of_numbers_.lanes = std::min(kWarpLanes, parts_);
  of_numbers_.warps = std::min(warps, parts_ / of_numbers_.lanes);
  // A sum over a whole block adds what each thread has loaded, whatever the layout is called.
  of_numbers_.run = std::clamp<int64_t>(parts_ / (kWarpLanes * warps), 1, kWidestLoad);
}

TritonReduction::Row TritonReduction::Add(std::span<const WeightedRow> rows, Layout layout,
                                          size_t width, bool upper_half) const {
  const auto plus = [](Row sum, const Row& term) {
    std::ranges::transform(sum, term, sum.begin(), std::plus());
    return sum;
  };
  const auto is_zero = [&](int64_t part) {
    return part >= std::ssize(rows) || rows[part].values.empty();
  };
  const auto product = [&](int64_t part) {
    if (is_zero(part)) return Row(width);
    Row row(rows[part].values.begin(), rows[part].values.end());
    ScaleArray(row, rows[part].weight);
    return row;
  };
  const auto plus_product = [&](Row sum, int64_t part) {
    if (is_zero(part) || fusion_ == MergeFusion::kNone) return plus(std::move(sum), product(part));
    FmaArray(rows[part].values, rows[part].weight, sum);
    return sum;
  };

  const int64_t threads = layout.lanes * layout.warps;
  std::vector<Row> of_warps;
  for (int64_t first = 0; first < threads; first += layout.lanes) {
    std::vector<Row> of_lanes;
    const int64_t half = layout.lanes / 2;
    if (threads < parts_) {
      for (int64_t own = first; own < first + layout.lanes; ++own) {
        const auto nth = [&](int64_t n) {
          return (n / layout.run * threads + own) * layout.run + n % layout.run;
        };
        Row sum = fusion_ == MergeFusion::kNew ? plus_product(product(nth(0)), nth(1))
                                               : plus_product(product(nth(1)), nth(0));
        for (int64_t n = 2; n < parts_ / threads; ++n) sum = plus_product(std::move(sum), nth(n));
        of_lanes.push_back(std::move(sum));
      }
    } else if (half == 0) {
      of_lanes.push_back(product(first));
    } else {
      for (int64_t low = first; low < first + half; ++low) {
        const int64_t own = upper_half ? low + half : low;
        of_lanes.push_back(plus_product(product(own ^ half), own));
      }
    }
    of_warps.push_back(Reduce(Reduction::kFalling, std::span(of_lanes), plus));
  }
  return Reduce(Reduction::kFalling, std::span(of_warps), plus);
}

void TritonReduction::AddRows(std::span<const WeightedRow> rows, std::span<float> sums) const {
  if (!sums.empty()) std::ranges::copy(Add(rows, of_rows_, sums.size(), false), sums.begin());
}

std::array<float, 2> TritonReduction::AddNumbers(std::span<const WeightedRow> numbers) const {
  // Warps exchange only the total of their first lane.
  return {Add(numbers, of_numbers_, 1, false)[0],
          Add(numbers, of_numbers_, 1, of_numbers_.warps == 1)[0]};
}

int TritonReduction::TotalFor(int64_t column) const {
  return ((column / run_ % column_lanes_) & (of_numbers_.lanes / 2)) != 0 ? 1 : 0;
}

}  // namespace lastbit
