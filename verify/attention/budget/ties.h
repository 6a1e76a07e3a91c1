// Which roundings may go the same way. The tight tier adds errors in quadrature only between
// classes; within one they add up in full.
#pragma once

#include <cstdint>

#include "verify/attention/budget/oracle.h"

namespace lastbit {

// Numbers whose significands agree to a sixteenth of a unit in the last place share a class. Wide
// formats get coarser classes than that, which only widens the budget.
inline constexpr int kMostTieClassBits = 11;
inline constexpr int kMostTieClasses = 1 << kMostTieClassBits;

inline int TieClassBits(const Format& format) {
  return std::min(format.fraction_bits + 4, kMostTieClassBits);
}

// The class of `value` when it is rounded to `format`.
inline int TieClass(double value, const Format& format) {
  const int bits = TieClassBits(format);
  // To nearest, so that noise does not part the copies of a short number.
  const uint64_t rounded = (std::bit_cast<uint64_t>(value) >> (51 - bits)) + 1;
  return static_cast<int>(rounded >> 1 & ((uint64_t{1} << bits) - 1));
}

// Sums sizes by class.
class TieSums {
 public:
  void Add(int tie_class, double size) {
    if (sums_[tie_class] == 0) used_.push_back(tie_class);
    sums_[tie_class] += size;
  }

  struct Totals {
    double root_sum_square = 0;
    double largest = 0;
  };

  // Leaves the sums empty.
  Totals Take();

 private:
  std::array<double, kMostTieClasses> sums_ = {};
  std::vector<int> used_;
};

// A weight is rounded as exp(score - some maximum). Keys are classed twice: by score, for those
// that meet the same maximum, and by score less the maximum of the keys just before, for those
// that meet a moving maximum in the same way, as on a ramp.
class WeightTies {
 public:
  WeightTies(const TileOracle& oracle, const Format& weights);

  // The total weight of the heavier of the two classes of the key at [position][lane].
  float ClassWeight(size_t index) const {
    const size_t lane = index % kTileRows;
    return std::max(class_weights_[0][size_t{classes_[index][0]} * kTileRows + lane],
                    class_weights_[1][size_t{classes_[index][1]} * kTileRows + lane]);
  }

  // The root of the sum over classes of (the sum of `sizes` in the class)^2, by whichever classing
  // gives more.
  PerLane<double> RootSumSquare(std::span<const float> sizes) const;

  // The same of the weights themselves.
  double WeightRootSumSquare(int lane) const { return weight_spread_[lane]; }

 private:
  using ClassSums = std::array<Array<float>, 2>;
  ClassSums EmptySums() const;
  void Add(size_t index, float size, ClassSums& sums) const;
  static PerLane<double> Spread(const ClassSums& sums);

  int class_count_;
  std::vector<std::array<uint16_t, 2>> classes_;
  ClassSums class_weights_;
  PerLane<double> weight_spread_ = {};
};

}  // namespace lastbit
