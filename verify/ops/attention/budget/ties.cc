#include "verify/ops/attention/budget/ties.h"

#include <cmath>
#include <utility>

#include "support/parallel.h"
#include "verify/ops/attention/budget/key_errors.h"

namespace lastbit {
namespace {

// The weights that a block's keys are compared with.
struct Predecessors {
  PerLane<double> block;  // The best of the last significant block.
  PerLane<double> key;    // The last that is not negligible.
};

// One block's own best weight, and its last that is not negligible, or 0.
Predecessors EndsOf(const TileOracle& oracle, const PerLane<double>& lowest, int64_t first,
                    int count) {
  PerLane<double> best;
  best.fill(-INFINITY);
  PerLane<double> last = best;
  Vectorized([&] {
    for (int64_t position = first; position < first + count; ++position) {
      const double* scores = oracle.ScoresAt(position).scores;
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        const double score = scores[lane];
        const double before = last[lane];
        last[lane] = score > lowest[lane] ? score : before;
        best[lane] = Larger(last[lane], best[lane]);
      }
    }
  });
  return {oracle.WeightsOf(best), oracle.WeightsOf(last)};
}

std::vector<Predecessors> PredecessorsOfBlocks(const TileOracle& oracle) {
  PerLane<double> lowest;
  for (int lane = 0; lane < kTileRows; ++lane) {
    lowest[lane] = oracle.KeyLse(lane) + std::log(kNegligibleWeight);
  }
  std::vector<Predecessors> blocks((oracle.Tile().length + kBlockKeys - 1) / kBlockKeys);
  ForEachChunk(oracle, [&](int64_t, int64_t begin, int64_t end) {
    ForEachBlock(begin, end, [&](int64_t first, int count) {
      blocks[first / kBlockKeys] = EndsOf(oracle, lowest, first, count);
    });
  });
  PerLane<double> best = {};
  Predecessors before;
  before.block.fill(1);
  before.key.fill(1);
  for (Predecessors& block : blocks) {
    const Predecessors own = std::exchange(block, before);
    for (int lane = 0; lane < kTileRows; ++lane) {
      best[lane] = std::max(best[lane], own.block[lane]);
      if (own.block[lane] > kInsignificant * best[lane]) before.block[lane] = own.block[lane];
      if (own.key[lane] > 0) before.key[lane] = own.key[lane];
    }
  }
  return blocks;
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
    : threads_(oracle.Threads()), class_count_(ClassCount(oracle.Tile().length, weights)) {
  Unfilled<float> sizes(oracle.Tile().length * kTileRows);
  for (Unfilled<uint16_t>& classes : classes_) classes.resize(sizes.size());
  const auto place = [weights, mask = class_count_ - 1](double value, int lane) {
    return static_cast<uint16_t>((TieClass(value, weights) & mask) * kTileRows + lane);
  };
  const std::vector<Predecessors> predecessors = PredecessorsOfBlocks(oracle);
  const auto classify = [&](int64_t first, int count) {
    double block[kBlockElements];
    oracle.Weights(first, count, block);
    Vectorized([&] {
      Predecessors before = predecessors[first / kBlockKeys];
      for (int base = 0; base < count * kTileRows; base += kTileRows) {
        const size_t start = first * kTileRows + base;
        uint16_t* by_score = &classes_[0][start];
        uint16_t* by_block = &classes_[1][start];
        uint16_t* by_key = &classes_[2][start];
        float* own_sizes = &sizes[start];
#pragma omp simd
        for (int lane = 0; lane < kTileRows; ++lane) {
          const double weight = block[base + lane];
          const double key_before = before.key[lane];
          by_score[lane] = place(weight, lane);
          by_block[lane] = place(weight / before.block[lane], lane);
          by_key[lane] = place(weight / key_before, lane);
          const double counted = weight >= kNegligibleWeight ? weight : 0;
          own_sizes[lane] = static_cast<float>(counted);
          before.key[lane] = counted > 0 ? counted : key_before;
        }
      }
    });
  };
  ForEachChunk(oracle,
               [&](int64_t, int64_t begin, int64_t end) { ForEachBlock(begin, end, classify); });
  class_weights_ = SumByClass(sizes);
  weight_spread_ = Spread(class_weights_);
}

WeightTies::ClassSums WeightTies::SumByClass(std::span<const float> sizes) const {
  ClassSums sums;
  ParallelFor(kClassings, threads_, [&](int64_t classing) {
    sums[classing].resize(static_cast<size_t>(class_count_) * kTileRows);
    const uint16_t* places = classes_[classing].data();
    float* own = sums[classing].data();
#pragma GCC unroll 8
    for (size_t i = 0; i < sizes.size(); ++i) own[places[i]] += sizes[i];
  });
  return sums;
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

}  // namespace lastbit
