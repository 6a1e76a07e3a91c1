// What 13-bit sums can lose of each score of a tile.
#pragma once

#include "verify/ops/attention/budget/formulas/score_chops.h"
#include "verify/ops/attention/budget/oracle.h"

namespace lastbit {

using TileChops = KeyChops<kTileRows>;

// Then a unit sees the stored codes, since the scale can wait until the end.
bool HasOneScaleARow(const RowSource& source);

class ScoreChopper {
 public:
  ScoreChopper(const TileOracle& oracle, const Precision& precision);

  TileChops Measure(int64_t position);

 private:
  template <typename Change>
  PartialSums<kTileRows> Sum(const Change& change) const;

  const TileOracle& oracle_;
  bool stored_queries_;
  bool stored_keys_;
  PerLane<double> query_scales_ = {};
  double key_scale_ = 0;  // That `rows_` is set for.
  int runs_;
  Array<float> queries_;  // [element][kTileRows]
  Array<float> key_;
  PerLane<double> scaled_lift_ = {};
  ChopRows<kTileRows> rows_;
};

// The reach of every key, laid out [position][kTileRows].
Array<float> MeasureScoreChops(const TileOracle& oracle, const Precision& precision);

}  // namespace lastbit
