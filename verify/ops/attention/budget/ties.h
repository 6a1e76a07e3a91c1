// The tie classes of a tile.
#pragma once

#include <cstdint>

#include "verify/ops/attention/budget/formulas/ties.h"
#include "verify/ops/attention/budget/oracle.h"

namespace lastbit {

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

class WeightTies {
 public:
  WeightTies(const TileOracle& oracle, const Format& weights);

  // For `count` positions, each key's weight times the total weight of its heaviest class.
  void TimesClassWeights(int64_t first, int count, const double* weights, float* products) const;

  // The root of the sum over classes of (the class's weight)^2, by whichever classing gives most.
  double WeightRootSumSquare(int lane) const { return weight_spread_[lane]; }

 private:
  using ClassSums = std::array<Array<float>, kClassings>;  // Each is [class][lane].
  ClassSums SumByClass(std::span<const float> sizes) const;
  static PerLane<double> Spread(const ClassSums& sums);

  int threads_;
  int class_count_;
  std::array<Unfilled<uint16_t>, kClassings> classes_;  // Each key's place in ClassSums.
  ClassSums class_weights_;
  PerLane<double> weight_spread_ = {};
};

}  // namespace lastbit
