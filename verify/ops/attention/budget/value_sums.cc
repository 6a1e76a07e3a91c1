#include "verify/ops/attention/budget/value_sums.h"

#include <cmath>

#include "support/parallel.h"

namespace lastbit {
namespace {

// The magnitude and keywise sums come from one product, with their coefficients side by side.
constexpr int kPairLanes = 2 * kTileRows;

struct Chunk {
  int64_t begin;
  int64_t end;
  bool ends_split;
};

std::vector<Chunk> ChunksOf(const std::vector<int64_t>& split_starts, const RowTile& tile) {
  std::vector<int64_t> ends = split_starts;
  ends.push_back(tile.origin + tile.length);
  std::vector<Chunk> chunks;
  int64_t begin = 0;
  for (int64_t end : ends) {
    end = std::min(end - tile.origin, tile.length);
    for (; begin < end; begin = chunks.back().end) {
      chunks.push_back({begin, std::min(begin + kChunkKeys, end), begin + kChunkKeys >= end});
    }
  }
  return chunks;
}

struct ChunkSums {
  Array<double> mean;
  Array<float> pairs;
  Array<float> squares;
  Array<float> tilt;
  Array<double> flushable;
  KeyTotals keys;
  float largest_value = 0;
};

// p (the tilt - its mean) for `count` positions.
void TimesTiltGaps(const TileOracle& oracle, int64_t first, int count, const float* weights,
                   float* products) {
  PerLane<double> mean;
  for (int lane = 0; lane < kTileRows; ++lane) mean[lane] = oracle.MeanTilt(lane);
  const double* tilts = oracle.TiltsAt(first);
  Vectorized([=] {
    for (int i = 0; i < count * kTileRows; i += kTileRows) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        products[i + lane] = TimesTiltGap(weights[i + lane], tilts[i + lane], mean[lane]);
      }
    }
  });
}

void SumChunk(const TileOracle& oracle, const KeyErrors& errors, const Precision& precision,
              const WeightTies* ties, const Chunk& chunk, ChunkSums& sums) {
  const int width = oracle.Problem().value_width;
  const size_t size = static_cast<size_t>(width) * kTileRows;
  sums.mean.assign(size, 0);
  sums.pairs.assign(2 * size, 0);
  sums.squares.assign(ties != nullptr ? size : 0, 0);
  sums.tilt.assign(sums.squares.size(), 0);
  sums.flushable.assign(oracle.FlushBelow() > 0 ? size : 0, 0);
  sums.keys = {};
  const auto rounded = static_cast<float>(1 + precision.weight_roundoff);

  OperandReader values = oracle.ValueReader(OperandReader::Cut::kFewElements);
  ForEachBlock(chunk.begin, chunk.end, [&](int64_t first, int count) {
    alignas(64) KeyBlock keys;
    alignas(64) float pairs[2 * kBlockElements];
    alignas(64) float tied[kBlockElements];
    errors.Evaluate(first, count, keys, sums.keys);
    for (int key = 0; key < count; ++key) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        const int i = key * kTileRows + lane;
        pairs[key * kPairLanes + lane] = keys.narrow_weights[i];
        pairs[key * kPairLanes + kTileRows + lane] =
            KeywiseError(rounded, keys.shift[i], keys.underflow[i]);
      }
    }
    alignas(64) float tilted[kBlockElements];
    if (ties != nullptr) {
      ties->TimesClassWeights(first, count, keys.weights, tied);
      TimesTiltGaps(oracle, first, count, keys.narrow_weights, tilted);
    }

    values.Read(first, count, [&](const Panel& panel, Decoding& next) {
      const size_t stride = panel.stride;
      const std::span magnitudes(panel.values, count * stride);
      const size_t start = static_cast<size_t>(panel.offset) * kTileRows;
      const LaneProduct single{kTileRows, count, panel.elements, 1, panel.stride};
      const LaneProduct paired{kPairLanes, count, panel.elements, 1, panel.stride};
      MultiplyAdd(single, keys.weights, panel.exact, &sums.mean[start], next);
      MultiplyAdd(paired, pairs, panel.values, &sums.pairs[2 * start]);
      ForEachBelow(magnitudes, oracle.FlushBelow(), [&](size_t i) {
        const float* pair = pairs + i / stride * kPairLanes;
        for (int lane = 0; lane < kTileRows; ++lane) {
          sums.flushable[start + i % stride * kTileRows + lane] +=
              double{magnitudes[i]} * (pair[lane] + pair[kTileRows + lane]);
        }
      });
      if (ties == nullptr) return;
      Square(magnitudes);
      MultiplyAdd(single, tied, panel.values, &sums.squares[start]);
      Narrow({panel.exact, magnitudes.size()}, panel.values);
      MultiplyAdd(single, tilted, panel.values, &sums.tilt[start]);
    });
  });
  sums.largest_value = values.Largest();
}

void AddChunk(const ChunkSums& chunk, TileSums& sums) {
  for (size_t first = 0; first < chunk.mean.size(); first += kTileRows) {
    for (size_t lane = 0; lane < kTileRows; ++lane) {
      sums.mean[first + lane] += chunk.mean[first + lane];
      sums.magnitude[first + lane] += chunk.pairs[2 * first + lane];
      sums.keywise[first + lane] += chunk.pairs[2 * first + kTileRows + lane];
    }
  }
  for (size_t i = 0; i < chunk.squares.size(); ++i) sums.squares[i] += chunk.squares[i];
  for (size_t i = 0; i < chunk.tilt.size(); ++i) sums.tilt[i] += chunk.tilt[i];
  for (size_t i = 0; i < chunk.flushable.size(); ++i) sums.flushable[i] += chunk.flushable[i];
  sums.keys.Add(chunk.keys);
  sums.largest_value = std::max<double>(sums.largest_value, chunk.largest_value);
}

// One split's share of the row.
struct Partial {
  Array<double> mean;
  PerLane<double> weight = {};
};

// A partial is rounded after it is divided by its own weight, so that is what must tie.
Array<double> SplitSpread(const std::vector<Partial>& partials, const Format& format,
                          const Array<double>& split_total) {
  Array<double> spread(split_total.size());
  TieSums classes;
  for (size_t i = 0; i < spread.size(); ++i) {
    double kept = 0;
    for (const Partial& partial : partials) {
      if (partial.mean[i] == 0) continue;
      kept += std::fabs(partial.mean[i]);
      classes.Add(TieClass(partial.mean[i] / partial.weight[i % kTileRows], format),
                  std::fabs(partial.mean[i]));
    }
    spread[i] = SpreadOfPartials(classes.Take().root_sum_square, split_total[i], kept);
  }
  return spread;
}

}  // namespace

TileSums SumValues(const TileOracle& oracle, const KeyErrors& errors, const Precision& precision,
                   const WeightTies* ties) {
  const AttentionProblem& problem = oracle.Problem();
  const std::vector<int64_t>& starts = problem.requests[oracle.Tile().request].split_starts;
  const size_t size = static_cast<size_t>(problem.value_width) * kTileRows;
  TileSums sums;
  sums.size = oracle.Tile().size;
  sums.width = problem.value_width;
  sums.splits_known = !starts.empty() || precision.max_splits == 1;
  for (auto* sum :
       {&sums.mean, &sums.magnitude, &sums.keywise, &sums.flushable, &sums.split_total}) {
    sum->resize(size);
  }
  sums.squares.resize(ties != nullptr ? size : 0);
  sums.tilt.resize(sums.squares.size());

  const bool keeps_partials = ties != nullptr && starts.size() > 1 && precision.narrows_partials;
  std::vector<Partial> partials;
  Partial open{Array<double>(sums.splits_known ? size : 0)};
  const auto add_to_split = [&](const ChunkSums& chunk, bool ends_split) {
    for (size_t i = 0; i < size; ++i) open.mean[i] += chunk.mean[i];
    for (int lane = 0; lane < kTileRows; ++lane) open.weight[lane] += chunk.keys.weight[lane];
    if (!ends_split) return;
    for (size_t i = 0; i < size; ++i) sums.split_total[i] += std::fabs(open.mean[i]);
    if (keeps_partials && std::ssize(partials) < kMostKeptPartials) partials.push_back(open);
    std::fill(open.mean.begin(), open.mean.end(), 0);
    open.weight = {};
  };

  // Chunks run in waves and are added in order, so that memory is bounded and bits are fixed.
  const std::vector<Chunk> chunks = ChunksOf(starts, oracle.Tile());
  const size_t wave_size = oracle.Threads() > 1 ? 4 * oracle.Threads() : 1;
  std::vector<ChunkSums> wave(std::min(wave_size, chunks.size()));
  for (size_t first = 0; first < chunks.size(); first += wave.size()) {
    const auto count = static_cast<int64_t>(std::min(wave.size(), chunks.size() - first));
    ParallelFor(count, oracle.Threads(), [&](int64_t i) {
      SumChunk(oracle, errors, precision, ties, chunks[first + i], wave[i]);
    });
    for (int64_t i = 0; i < count; ++i) {
      AddChunk(wave[i], sums);
      if (sums.splits_known) add_to_split(wave[i], chunks[first + i].ends_split);
    }
  }

  if (!sums.splits_known) sums.split_total = sums.magnitude;
  if (ties != nullptr) {
    sums.split_spread = keeps_partials ? SplitSpread(partials, problem.out_format, sums.split_total)
                                       : sums.split_total;
  }
  return sums;
}

}  // namespace lastbit
