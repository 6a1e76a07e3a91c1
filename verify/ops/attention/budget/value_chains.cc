#include "verify/ops/attention/budget/value_chains.h"

#include "verify/ops/attention/budget/formulas/value_chains.h"
#include "verify/ops/attention/budget/key_errors.h"

namespace lastbit {
namespace {

// Sums `change(p v * unit, index)` for every channel.
template <typename Change>
Array<PartialSums<kTileRows>> SumChannels(const TileOracle& oracle, double unit,
                                          const Change& change) {
  const int width = oracle.Problem().value_width;
  Array<PartialSums<kTileRows>> channels(width);
  OperandReader reader = oracle.ValueReader(OperandReader::Cut::kFewElements);
  ForEachBlock(0, oracle.Tile().length, [&](int64_t first, int count) {
    double exact_weights[kBlockElements];
    alignas(64) float weights[kBlockElements] = {};
    alignas(64) float values[kBlockKeys * kNarrowPanel] = {};
    oracle.Weights(first, count, exact_weights);
    for (int i = 0; i < count * kTileRows; ++i) {
      weights[i] = static_cast<float>(exact_weights[i] >= kNegligibleWeight ? exact_weights[i] : 0);
    }
    reader.Read(first, count, [&](const Panel& panel, Decoding&) {
      Vectorized([&] {
        for (int i = 0; i < count * kNarrowPanel; ++i) {
          values[i] = static_cast<float>(panel.exact[i] * unit);
        }
        for (int element = 0; element < panel.elements; ++element) {
          const ptrdiff_t channel = panel.offset + element;
          for (ptrdiff_t key = 0; key < count; key += kRunLength) {
            const float* left = &weights[key * kTileRows];
            const float* right = &values[key * kNarrowPanel + element];
            channels[channel].AddRun((first + key) / kRunLength, [&](ptrdiff_t k, int lane) {
              return change(left[k * kTileRows + lane] * right[k * kNarrowPanel],
                            channel * kTileRows + lane);
            });
          }
        }
      });
    });
  });
  return channels;
}

}  // namespace

Array<ValueChain> MeasureValueChains(const TileOracle& oracle, const Precision& precision,
                                     const TileSums& sums) {
  const double unit = ChainUnit(sums.largest_value);
  const Array<PartialSums<kTileRows>> products =
      SumChannels(oracle, unit, [](float x, size_t) { return x; });

  PerLane<float> lift = {};
  for (int lane = 0; lane < sums.size; ++lane) {
    lift[lane] = static_cast<float>(unit * ValueLift(precision, sums.rows[lane]));
  }
  Array<float> limits(products.size() * kTileRows);
  const auto half_chop = static_cast<float>(precision.value_chop / 2);
  Vectorized([&] {
    for (size_t channel = 0; channel < products.size(); ++channel) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        limits[channel * kTileRows + lane] =
            ChopLimit(half_chop, products[channel].Largest(lane), lift[lane]);
      }
    }
  });
  const Array<PartialSums<kTileRows>> losses = SumChannels(
      oracle, unit, [limit = limits.data()](float x, size_t i) { return MeanChop(x, limit[i]); });

  Array<ValueChain> chains(limits.size());
  const double back = 1 / unit;
  Vectorized([&] {
    for (size_t channel = 0; channel < products.size(); ++channel) {
      const PartialSums<kTileRows>& own = products[channel];
      const PartialSums<kTileRows>& lost = losses[channel];
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        SetChain(own, lost, lane, back, chains[channel * kTileRows + lane]);
      }
    }
  });
  return chains;
}

}  // namespace lastbit
