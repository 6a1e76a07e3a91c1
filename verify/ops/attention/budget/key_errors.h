// How far each key's softmax weight can be from the reference's, over a tile.
#pragma once

#include "verify/ops/attention/budget/formulas/key_errors.h"
#include "verify/ops/attention/budget/oracle.h"
#include "verify/ops/attention/budget/score_chops.h"
#include "verify/ops/attention/budget/ties.h"
#include "verify/ops/attention/budget/tile_sums.h"

namespace lastbit {

inline constexpr int kBlockElements = kBlockKeys * kTileRows;

// For one block of positions: the weights, and each field of KeyError.
struct KeyBlock {
  double weights[kBlockElements];
  float narrow_weights[kBlockElements];
  float exponent[kBlockElements];
  float shift[kBlockElements];
  float underflow[kBlockElements];

  KeyError At(int i) const { return {narrow_weights[i], exponent[i], shift[i], underflow[i]}; }
  void Set(int i, KeyError error) {
    narrow_weights[i] = error.weight;
    exponent[i] = error.exponent;
    shift[i] = error.shift;
    underflow[i] = error.underflow;
  }
};

class KeyErrors : public KeyRules<kTileRows> {
 public:
  // `measured` is null unless the method is kMeasured.
  KeyErrors(const TileOracle& oracle, const Precision& precision, const WeightTies* measured);

  void Evaluate(int64_t first, int count, KeyBlock& block, KeyTotals& totals) const;

  const RowArithmetic& Arithmetic(int lane) const { return arithmetic_[lane]; }

 private:
  // Where a score's error comes from.
  enum class Source {
    kWorstCase,
    kChops,
    kTable,  // Scores that are capped or biased have theirs worked out beforehand.
  };

  void TabulateScoreErrors();
  template <Source kSource>
  ScoreError DotError(const KeyScores& key, double scaled, int64_t position, int lane) const;
  template <Source kSource>
  ScoreError ScoreErrorOf(const KeyScores& key, int64_t position, int lane) const;
  template <Source kSource>
  PerLane<double> HighestScores() const;
  template <Source kSource>
  KeyTotals FillErrors(int64_t first, int count, KeyBlock& block) const;

  void AddScaledUnderflows(int64_t first, int count, KeyBlock& block, KeyTotals& totals) const;

  const TileOracle& oracle_;
  const Precision& precision_;
  PerLane<RowArithmetic> arithmetic_ = {};
  Array<float> chops_;  // Empty unless they are measured.
  Source source_ = Source::kWorstCase;
  std::vector<ScoreError> table_;  // [position][kTileRows]
};

}  // namespace lastbit
