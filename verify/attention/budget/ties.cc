#include "verify/attention/budget/ties.h"

#include <cmath>
#include <utility>

#include "verify/attention/budget/key_errors.h"

namespace lastbit {
namespace {

// A block of keys whose best weight is this far under the row's best does not set the maximum
// that the keys after it are compared with.
constexpr double kInsignificant = 0x1p-16;

// Short rows need few classes, and clearing many would cost more than the row.
int ClassCount(int64_t keys, const Format& weights) {
  const auto ample = std::bit_ceil(static_cast<uint64_t>(16 * keys + 1));
  return static_cast<int>(std::min(ample, uint64_t{1} << TieClassBits(weights)));
}

}  // namespace

TieSums::Totals TieSums::Take() {
  Totals totals;
  for (const int tie_class : used_) {
    const double sum = std::exchange(sums_[tie_class], 0);
    totals.root_sum_square += sum * sum;
    totals.largest = std::max(totals.largest, sum);
  }
  used_.clear();
  totals.root_sum_square = std::sqrt(totals.root_sum_square);
  return totals;
}

WeightTies::WeightTies(const TileOracle& oracle, const Format& weights)
    : class_count_(ClassCount(oracle.Tile().length, weights)),
      classes_(oracle.Tile().length * kTileRows),
      class_weights_(EmptySums()) {
  const int mask = class_count_ - 1;
  PerLane<double> best = {};
  PerLane<double> inverse_before;
  inverse_before.fill(1);
  ForEachBlock(0, oracle.Tile().length, [&](int64_t first, int count) {
    double block[kBlockElements];
    oracle.Weights(first, count, block);
    PerLane<double> block_best = {};
    for (int i = 0; i < count * kTileRows; ++i) {
      const int lane = i % kTileRows;
      const size_t index = first * kTileRows + i;
      classes_[index] = {
          static_cast<uint16_t>(TieClass(block[i], weights) & mask),
          static_cast<uint16_t>(TieClass(block[i] * inverse_before[lane], weights) & mask)};
      if (block[i] < kNegligibleWeight) continue;
      Add(index, static_cast<float>(block[i]), class_weights_);
      block_best[lane] = std::max(block_best[lane], block[i]);
    }
    for (int lane = 0; lane < kTileRows; ++lane) {
      best[lane] = std::max(best[lane], block_best[lane]);
      if (block_best[lane] > kInsignificant * best[lane])
        inverse_before[lane] = 1 / block_best[lane];
    }
  });
  weight_spread_ = Spread(class_weights_);
}

WeightTies::ClassSums WeightTies::EmptySums() const {
  const size_t size = static_cast<size_t>(class_count_) * kTileRows;
  return {Array<float>(size), Array<float>(size)};
}

inline void WeightTies::Add(size_t index, float size, ClassSums& sums) const {
  for (int classing = 0; classing < 2; ++classing) {
    sums[classing][size_t{classes_[index][classing]} * kTileRows + index % kTileRows] += size;
  }
}

PerLane<double> WeightTies::Spread(const ClassSums& sums) {
  PerLane<double> spread = {};
  for (const Array<float>& classing : sums) {
    PerLane<double> squares = {};
    for (size_t i = 0; i < classing.size(); i += kTileRows) {
      for (int lane = 0; lane < kTileRows; ++lane) {
        squares[lane] += double{classing[i + lane]} * classing[i + lane];
      }
    }
    for (int lane = 0; lane < kTileRows; ++lane) {
      spread[lane] = std::max(spread[lane], std::sqrt(squares[lane]));
    }
  }
  return spread;
}

PerLane<double> WeightTies::RootSumSquare(std::span<const float> sizes) const {
  ClassSums sums = EmptySums();
  for (size_t i = 0; i < sizes.size(); ++i) Add(i, sizes[i], sums);
  return Spread(sums);
}

}  // namespace lastbit
