#include "verify/ops/attention/budget/row_order.h"

#include <cmath>

#include "verify/ops/attention/budget/key_errors.h"

namespace lastbit {
namespace {

struct Rises {
  PerLane<double> total = {};
  PerLane<double> most_in_stretch = {};
};

Rises CountRises(const TileOracle& oracle, int64_t block, bool backward) {
  const int64_t length = oracle.Tile().length;
  Rises rises;
  PerLane<double> in_stretch = {};
  PerLane<double> in_block;
  in_block.fill(-INFINITY);
  PerLane<double> to_beat = in_block;
  Vectorized([&] {
    for (int64_t step = 0; step < length; ++step) {
      if (step % kStretch == 0) in_stretch = {};
      if (step % block == 0) {
        to_beat = in_block;
        in_block.fill(-INFINITY);
      }
      const double* scores = oracle.ScoresAt(backward ? length - 1 - step : step).scores;
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        const double rise = scores[lane] > to_beat[lane] ? 1 : 0;
        rises.total[lane] += rise;
        in_stretch[lane] += rise;
        rises.most_in_stretch[lane] = Larger(in_stretch[lane], rises.most_in_stretch[lane]);
        to_beat[lane] = Larger(scores[lane], to_beat[lane]);
        in_block[lane] = Larger(scores[lane], in_block[lane]);
      }
    }
  });
  return rises;
}

PerLane<double> RisesOfRows(const TileOracle& oracle) {
  PerLane<double> most = {};
  for (const bool backward : {false, true}) {
    const Rises by_block = CountRises(oracle, kBlockKeys, backward);
    const Rises by_stretch =
        oracle.Tile().length > 2 * kStretch ? CountRises(oracle, kStretch, backward) : by_block;
    for (int lane = 0; lane < kTileRows; ++lane) {
      most[lane] = std::max(
          most[lane],
          MostRises(by_block.total[lane], by_block.most_in_stretch[lane], by_stretch.total[lane]));
    }
  }
  return most;
}

// sum p j: where the weight lies in the row.
PerLane<double> MeanPositions(const TileOracle& oracle) {
  PerLane<double> means = {};
  ForEachBlock(0, oracle.Tile().length, [&](int64_t first, int count) {
    double weights[kBlockElements];
    oracle.Weights(first, count, weights);
    for (int key = 0; key < count; ++key) {
      for (int lane = 0; lane < kTileRows; ++lane) {
        means[lane] += weights[key * kTileRows + lane] * static_cast<double>(first + key);
      }
    }
  });
  return means;
}

}  // namespace

PerLane<RowOrder> MeasureRowOrders(const TileOracle& oracle, const WeightTies& ties,
                                   const Precision& precision) {
  const PerLane<double> rises = RisesOfRows(oracle);
  const PerLane<double> positions = MeanPositions(oracle);
  PerLane<RowOrder> orders;
  for (int lane = 0; lane < oracle.Tile().size; ++lane) {
    if (oracle.IsEmpty(lane)) continue;
    const double centre = positions[lane] - static_cast<double>(oracle.Tile().first[lane]);
    orders[lane] = OrderOf(precision, oracle.KeysOf(lane), oracle.Sink(lane),
                           {oracle.KeyLse(lane), oracle.LargestWeight(lane), oracle.MeanScore(lane),
                            centre, rises[lane], ties.WeightRootSumSquare(lane)});
  }
  return orders;
}

}  // namespace lastbit
