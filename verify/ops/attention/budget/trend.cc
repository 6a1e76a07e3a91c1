#include "verify/ops/attention/budget/trend.h"

#include <cmath>

namespace lastbit {

TrendProbes ProbesOf(const TileBudget& budget) {
  constexpr int kLanes = kTrends * kTileRows;
  const TileOracle& oracle = budget.Oracle();
  const int width = budget.Sums().width;
  const double unit = 1 / ValueUnit(budget.Sums().largest_value);
  Array<float> sums(static_cast<size_t>(width) * kLanes);
  OperandReader reader = oracle.ValueReader(OperandReader::Cut::kFewElements);
  ForEachBlock(0, oracle.Tile().length, [&](int64_t first, int count) {
    double weights[kBlockElements];
    alignas(64) float factors[kBlockKeys * kLanes] = {};
    oracle.Weights(first, count, weights);
    for (int key = 0; key < count; ++key) {
      for (int lane = 0; lane < budget.Sums().size; ++lane) {
        const auto [gain, scale] =
            ProbeFactors(budget.Row(lane), width, weights[key * kTileRows + lane],
                         oracle.TiltsAt(first + key)[lane]);
        factors[key * kLanes + lane] = gain;
        factors[key * kLanes + kTileRows + lane] = scale;
      }
    }
    reader.Read(first, count, [&](const Panel& panel, Decoding&) {
      for (int i = 0; i < count * panel.stride; ++i)
        panel.values[i] = static_cast<float>(panel.exact[i] * unit);
      MultiplyAdd({kLanes, count, panel.elements, 1, panel.stride}, factors, panel.values,
                  &sums[static_cast<size_t>(panel.offset) * kLanes]);
    });
  });

  TrendProbes probes;
  for (Array<double>& probe : probes) probe.resize(static_cast<size_t>(width) * kTileRows);
  for (int i = 0; i < kLanes; ++i) {
    double squares = 0;
    for (size_t at = i; at < sums.size(); at += kLanes) squares += double{sums[at]} * sums[at];
    if (!std::isnormal(squares)) continue;
    const double inverse = 1 / std::sqrt(squares);
    for (int channel = 0; channel < width; ++channel) {
      probes[i / kTileRows][TileBudget::Index(i % kTileRows, channel)] =
          sums[static_cast<size_t>(channel) * kLanes + i] * inverse;
    }
  }
  return probes;
}

}  // namespace lastbit
