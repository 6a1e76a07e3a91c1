#include "verify/ops/attention/budget/score_chops.h"

#include <utility>

#include "numerics/convert.h"

namespace lastbit {
namespace {

void ReadForUnit(const RowSource& source, bool as_stored, int64_t row, std::span<float> out) {
  if (as_stored) return source.ReadElements(row, out);
  source.ReadOperands(row, Dequantization::kExact, kFp32, out);
}

}  // namespace

bool HasOneScaleARow(const RowSource& source) {
  const float first = source.parts.front().scale.value_or(1);
  return std::ranges::all_of(source.parts, [&](const RowPart& part) {
    return !part.HasScalesFor(ScaleReach::kGroup) && part.scale.value_or(1) == first;
  });
}

ScoreChopper::ScoreChopper(const TileOracle& oracle, const Precision& precision)
    : oracle_(oracle),
      stored_queries_(HasOneScaleARow(oracle.Problem().queries)),
      stored_keys_(HasOneScaleARow(oracle.Problem().keys)),
      runs_((oracle.Problem().qk_width + kRunLength - 1) / kRunLength),
      queries_(static_cast<size_t>(runs_) * kRunLength * kTileRows),
      key_(queries_.size() / kTileRows) {
  rows_.as_stored = stored_queries_ && stored_keys_;
  std::vector<float> row(oracle.Problem().qk_width);
  for (int lane = 0; lane < oracle.Tile().size; ++lane) {
    if (oracle.IsEmpty(lane)) continue;
    const RowSource& queries = oracle.Problem().queries;
    const int64_t index = oracle.Tile().rows[lane];
    ReadForUnit(queries, stored_queries_, index, row);
    query_scales_[lane] = stored_queries_ ? std::fabs(queries.parts.front().ScaleOfRow(index)) : 1;
    for (size_t i = 0; i < row.size(); ++i) queries_[i * kTileRows + lane] = row[i];
    for (size_t first = 0; first < row.size(); first += kRunLength) {
      const auto run =
          std::span(row).subspan(first, std::min<size_t>(kRunLength, row.size() - first));
      rows_.used_runs[lane] += LargestMagnitude(run) > 0 ? 1.0F : 0.0F;
    }
    const double lift = SubnormalLift(precision, oracle.LargestQuery(lane), oracle.LargestKey());
    scaled_lift_[lane] = lift / query_scales_[lane];
    rows_.nonzero[lane] = static_cast<float>(oracle.NonzeroQueryElements(lane));
  }
}

// Sums `change(product, lane)` over the key's products.
template <typename Change>
inline PartialSums<kTileRows> ScoreChopper::Sum(const Change& change) const {
  PartialSums<kTileRows> sums;
  for (ptrdiff_t run = 0; run < runs_; ++run) {
    const float* left = &queries_[run * kRunLength * kTileRows];
    const float* right = &key_[run * kRunLength];
    sums.AddRun(
        run, [&](int k, int lane) { return change(left[k * kTileRows + lane] * right[k], lane); });
  }
  return sums;
}

TileChops ScoreChopper::Measure(int64_t position) {
  const AttentionProblem& problem = oracle_.Problem();
  const int64_t row = KeyRow(problem, oracle_.Tile(), position);
  TileChops chops;
  if (row == kNoKey) return chops;
  PrefetchAhead(problem, oracle_.Tile(), problem.keys, position);
  const double scale = stored_keys_ ? std::fabs(problem.keys.parts.front().ScaleOfRow(row)) : 1;
  if (scale == 0) return chops;
  if (std::exchange(key_scale_, scale) != scale) {
    for (int lane = 0; lane < kTileRows; ++lane) {
      rows_.SetScales(lane, problem.score.scale, query_scales_[lane], scale, scaled_lift_[lane]);
    }
  }
  ReadForUnit(problem.keys, stored_keys_, row, std::span(key_).first(problem.qk_width));
  Vectorized([&] { chops = ChopsOf(rows_, [&](const auto& change) { return Sum(change); }); });
  return chops;
}

Array<float> MeasureScoreChops(const TileOracle& oracle, const Precision& precision) {
  Array<float> all(oracle.Tile().length * kTileRows);
  ForEachChunk(oracle, [&](int64_t, int64_t begin, int64_t end) {
    ScoreChopper chopper(oracle, precision);
    for (int64_t position = begin; position < end; ++position) {
      std::ranges::copy(chopper.Measure(position).reach, &all[position * kTileRows]);
    }
  });
  return all;
}

}  // namespace lastbit
