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
    : class_count_(ClassCount(oracle.Tile().length, weights)), class_weights_(EmptySums()) {
  for (Array<uint16_t>& classes : classes_) classes.resize(oracle.Tile().length * kTileRows);
  const auto place = [weights, mask = class_count_ - 1](double value, int lane) {
    return static_cast<uint16_t>((TieClass(value, weights) & mask) * kTileRows + lane);
  };
  PerLane<double> best = {};
  PerLane<double> block_before;
  PerLane<double> key_before;
  block_before.fill(1);
  key_before.fill(1);
  ForEachBlock(0, oracle.Tile().length, [&](int64_t first, int count) {
    double block[kBlockElements];
    float sizes[kBlockElements];
    oracle.Weights(first, count, block);
    PerLane<double> block_best = {};
    Vectorized([&] {
      for (int base = 0; base < count * kTileRows; base += kTileRows) {
        uint16_t* by_score = &classes_[0][first * kTileRows + base];
        uint16_t* by_block = &classes_[1][first * kTileRows + base];
        uint16_t* by_key = &classes_[2][first * kTileRows + base];
#pragma omp simd
        for (int lane = 0; lane < kTileRows; ++lane) {
          const double weight = block[base + lane];
          const double before = key_before[lane];
          by_score[lane] = place(weight, lane);
          by_block[lane] = place(weight / block_before[lane], lane);
          by_key[lane] = place(weight / before, lane);
          const double counted = weight >= kNegligibleWeight ? weight : 0;
          sizes[base + lane] = static_cast<float>(counted);
          key_before[lane] = counted > 0 ? counted : before;
          block_best[lane] = Larger(block_best[lane], counted);
        }
      }
    });
    Add(first * kTileRows, std::span(sizes).first(count * kTileRows), class_weights_);
    for (int lane = 0; lane < kTileRows; ++lane) {
      best[lane] = std::max(best[lane], block_best[lane]);
      if (block_best[lane] > kInsignificant * best[lane]) block_before[lane] = block_best[lane];
    }
  });
  weight_spread_ = Spread(class_weights_);
}

WeightTies::ClassSums WeightTies::EmptySums() const {
  ClassSums sums;
  sums.fill(Array<float>(static_cast<size_t>(class_count_) * kTileRows));
  return sums;
}

void WeightTies::Add(size_t first, std::span<const float> sizes, ClassSums& sums) const {
  for (int classing = 0; classing < kClassings; ++classing) {
    const uint16_t* places = classes_[classing].data() + first;
    float* own = sums[classing].data();
#pragma GCC unroll 8
    for (size_t i = 0; i < sizes.size(); ++i) own[places[i]] += sizes[i];
  }
}

void WeightTies::TimesClassWeights(int64_t first, int count, const double* weights,
                                   float* products) const {
  const int size = count * kTileRows;
  std::fill_n(products, size, 0.0F);
  for (int classing = 0; classing < kClassings; ++classing) {
    const uint16_t* places = classes_[classing].data() + first * kTileRows;
    const float* totals = class_weights_[classing].data();
#pragma GCC unroll 8
    for (int i = 0; i < size; ++i) products[i] = Larger(totals[places[i]], products[i]);
  }
  Vectorized([=] {
#pragma omp simd
    for (int i = 0; i < size; ++i) {
      const double product = weights[i] * products[i];
      products[i] = static_cast<float>(product >= kNegligibleWeight ? product : 0);
    }
  });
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
  Add(0, sizes, sums);
  return Spread(sums);
}

}  // namespace lastbit
