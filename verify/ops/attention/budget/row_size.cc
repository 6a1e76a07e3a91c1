#include "verify/ops/attention/budget/row_size.h"

#include "verify/ops/attention/budget/projector.h"

namespace lastbit {
namespace {

PerLane<double> SumKeys(const TileBudget& budget, const Projector<1>& directions) {
  const auto u = static_cast<float>(budget.Types().weight_roundoff);
  const float summed = budget.Types().rounded_denominator ? 1 : 0;
  std::vector<PerLane<double>> chunks(ChunkCount(budget.Oracle().Tile()));
  ForEachChunk(budget.Oracle(), [&](int64_t chunk, int64_t begin, int64_t end) {
    Projector<1> projector = directions;
    KeyTotals unused;
    ForEachBlock(begin, end, [&](int64_t first, int count) {
      KeyBlock keys;
      budget.Keys().Evaluate(first, count, keys, unused);
      projector.Project(first, count);
      PerLane<float> sums = {};
      Vectorized([&] {
        for (int key = 0; key < count; ++key) {
#pragma omp simd
          for (int lane = 0; lane < kTileRows; ++lane) {
            sums[lane] +=
                KeySize(keys.At(key * kTileRows + lane), projector.At(key, lane), u, summed);
          }
        }
      });
      for (int lane = 0; lane < kTileRows; ++lane) chunks[chunk][lane] += sums[lane];
    });
  });
  PerLane<double> total = {};
  for (const PerLane<double>& chunk : chunks) {
    for (int lane = 0; lane < kTileRows; ++lane) total[lane] += chunk[lane];
  }
  return total;
}

}  // namespace

PerLane<SizeTest> TestSizes(const TileBudget& budget, const TileOutputs& outputs) {
  const Projector<1> projector(budget, [&](int, int lane, int channel) {
    const size_t i = static_cast<size_t>(lane) * budget.Sums().width + channel;
    return SizeDirection(outputs.errors[i], outputs.elements[i].allowance);
  });
  const PerLane<double> keys = SumKeys(budget, projector);

  PerLane<SizeTest> results;
  TieSums classes;
  for (int lane = 0; lane < budget.Sums().size; ++lane) {
    if (budget.Factors(lane).exact) continue;
    const auto direction = [&](int channel) { return projector.Component(lane, channel); };
    results[lane] = TestSize(budget.Row(lane, outputs), direction, keys[lane],
                             projector.ReferenceSize(lane), classes);
  }
  return results;
}

}  // namespace lastbit
