// The fp64 reference for one tile of rows, from the stored operands. Arrays over a tile are laid
// out [position or channel][kTileRows], and a row's place in the tile is its lane.
#pragma once

#include <array>
#include <cfloat>
#include <functional>

#include "verify/ops/attention/budget/formulas/row_arithmetic.h"
#include "verify/ops/attention/budget/operand_reader.h"
#include "verify/ops/attention/budget/score_rules.h"

namespace lastbit {

// Work is cut into runs of at most this many keys, whatever the thread count. Sums of magnitudes
// are kept in fp32 only within one.
inline constexpr int64_t kChunkKeys = 2048;

// An array that starts out undefined, so that each thread is the first to touch its own part.
template <typename T>
struct UnfilledAllocator : LineAllocator<T> {
  void construct(T*) {}
};
template <typename T>
using Unfilled = std::vector<T, UnfilledAllocator<T>>;

// One position, in every lane.
struct KeyScores {
  const double* scores;     // Capped and biased, or -inf where the row sees no key.
  const float* magnitudes;  // |sm_scale| * sum |q||k|
  const float* flushable;   // The part of that sum that a matrix unit may drop.
};

class TileOracle {
 public:
  // Computes every score. Operands below `flush_below` are also tallied as ones that a matrix unit
  // may drop. Refuses operands that are not finite.
  TileOracle(const AttentionProblem& problem, const RowTile& tile, Dequantization form,
             double flush_below, int threads);

  const AttentionProblem& Problem() const { return problem_; }
  const RowTile& Tile() const { return tile_; }
  int Threads() const { return threads_; }
  double FlushBelow() const { return flush_below_; }

  KeyScores ScoresAt(int64_t position) const {
    static constexpr PerLane<float> kNothing = {};
    const size_t first = position * kTileRows;
    return {&scores_[first], &magnitudes_[first],
            flushable_.empty() ? kNothing.data() : &flushable_[first]};
  }

  // Only if the scores are not plain, and the row sees the key.
  const ScoreParts& PartsAt(int64_t position, int lane) const {
    return parts_[position * kTileRows + lane];
  }
  // The derivative of a score by sm_scale * q.k.
  double CapSlope(int64_t position, int lane) const {
    return parts_.empty() ? 1 : PartsAt(position, lane).cap_slope;
  }
  // The derivatives of the scores by ln(sm_scale), from a position on. They are the scores if those
  // are plain. Any that belongs to a weight of 0 may be -inf.
  const double* TiltsAt(int64_t position) const {
    return &(tilts_.empty() ? scores_ : tilts_)[position * kTileRows];
  }

  double LargestKey() const { return largest_key_; }
  double LargestQuery(int lane) const { return largest_query_[lane]; }
  int NonzeroQueryElements(int lane) const { return nonzero_[lane]; }

  // The log of the sum of exp(score), with no sink; -inf for a row with no keys.
  double KeyLse(int lane) const { return top_[lane] + log_sum_[lane]; }
  bool IsEmpty(int lane) const { return inverse_sum_[lane] == 0; }
  double Sink(int lane) const;
  RowKeys KeysOf(int lane) const;
  // Of the weights over the keys alone: sum p s, the same of the tilts, sum p^2 and the largest p.
  double MeanScore(int lane) const { return mean_score_[lane]; }
  double MeanTilt(int lane) const { return mean_tilt_[lane]; }
  double SquaredWeights(int lane) const { return squared_weights_[lane]; }
  double LargestWeight(int lane) const { return inverse_sum_[lane]; }

  // The softmax weight of one score in each lane.
  PerLane<double> WeightsOf(const PerLane<double>& scores) const;
  // The softmax weights of `count` positions, over the keys alone.
  void Weights(int64_t first, int count, double* weights) const;
  OperandReader ValueReader(OperandReader::Cut cut) const {
    return {problem_, tile_, problem_.values, problem_.value_width, form_, cut};
  }

 private:
  struct Queries;
  Queries ReadQueries();
  float ScoreChunk(const Queries& queries, int64_t begin, int64_t end);
  void TallyFlushable(const Queries& queries, const Panel& keys, int64_t first);
  void ApplyRules(int64_t begin, int64_t end);
  void SumExponentials();
  void SumTilts();
  void Exponentials(const double* scores, int count, double* values) const;
  void Normalize(int count, double* weights) const;

  const AttentionProblem& problem_;
  const RowTile& tile_;
  Dequantization form_;
  double flush_below_;
  int threads_;

  Unfilled<double> scores_;
  Unfilled<float> magnitudes_;
  Array<float> flushable_;
  std::vector<ScoreParts> parts_;  // These two are empty if the scores are plain.
  Unfilled<double> tilts_;
  double largest_key_ = 0;
  PerLane<double> largest_query_ = {};
  PerLane<int> nonzero_ = {};
  PerLane<double> top_ = {};
  PerLane<double> log_sum_ = {};
  PerLane<double> inverse_sum_ = {};
  PerLane<double> mean_score_ = {};
  PerLane<double> mean_tilt_ = {};
  PerLane<double> squared_weights_ = {};
};

// Calls `visit(first, count)` for each block of [begin, end).
template <typename Visit>
void ForEachBlock(int64_t begin, int64_t end, const Visit& visit) {
  for (int64_t first = begin; first < end; first += kBlockKeys) {
    visit(first, static_cast<int>(std::min<int64_t>(kBlockKeys, end - first)));
  }
}

inline int64_t ChunkCount(const RowTile& tile) {
  return (tile.length + kChunkKeys - 1) / kChunkKeys;
}

// Calls `task(chunk, begin, end)` for each chunk of the tile's positions, on its threads.
void ForEachChunk(const TileOracle& oracle,
                  const std::function<void(int64_t, int64_t, int64_t)>& task);

// The largest in each lane of `value(key, position, lane)`, and at least -DBL_MAX. NaN is passed
// over.
template <typename Value>
PerLane<double> LargestOverKeys(const TileOracle& oracle, const Value& value) {
  PerLane<double> top;
  top.fill(-DBL_MAX);
  std::vector<PerLane<double>> tops(ChunkCount(oracle.Tile()), top);
  ForEachChunk(oracle, [&](int64_t chunk, int64_t begin, int64_t end) {
    Vectorized([&] {
      PerLane<double> own = tops[chunk];
      for (int64_t position = begin; position < end; ++position) {
        const KeyScores key = oracle.ScoresAt(position);
        PerLane<double> values;
#pragma omp simd
        for (int lane = 0; lane < kTileRows; ++lane) values[lane] = value(key, position, lane);
#pragma omp simd
        for (int lane = 0; lane < kTileRows; ++lane) own[lane] = Larger(values[lane], own[lane]);
      }
      tops[chunk] = own;
    });
  });
  for (const PerLane<double>& own : tops) {
    for (int lane = 0; lane < kTileRows; ++lane) top[lane] = std::max(top[lane], own[lane]);
  }
  return top;
}

// Calls `visit(index)` for each magnitude that is not zero but is below `limit`.
void ForEachBelow(std::span<const float> magnitudes, double limit,
                  const std::function<void(size_t)>& visit);

}  // namespace lastbit
