// The sums of one tile of rows.
#pragma once

#include "support/simd.h"
#include "verify/ops/attention/budget/formulas/sums.h"
#include "verify/ops/attention/budget/formulas/team.h"

namespace lastbit {

// KeySums of each lane, and the sum of its weights.
struct KeyTotals {
  PerLane<double> weight = {};
  PerLane<double> shift = {};
  PerLane<double> underflow = {};
  PerLane<double> exponent_error = {};
  PerLane<double> score_error = {};

  void Add(const KeyTotals& other);
  KeySums Of(int lane) const {
    return {shift[lane], underflow[lane], exponent_error[lane], score_error[lane]};
  }
};

struct TileSums {
  BudgetMethod method = BudgetMethod::kWorstCase;
  int size = 0;  // Rows.
  int width = 0;
  PerLane<RowSums> rows;
  KeyTotals keys;
  double largest_value = 0;
  bool splits_known = false;

  // The fields of ChannelSums, each laid out [channel][kTileRows]. Those that the method has no use
  // for are empty.
  Array<double> mean;
  Array<double> magnitude;
  Array<double> keywise;
  Array<double> flushable;
  Array<double> split_total;
  Array<double> squares;
  Array<double> split_spread;
  Array<double> tilt;
  Array<ValueChain> chains;

  ChannelSums At(size_t i) const {
    const bool tied = method != BudgetMethod::kWorstCase;
    return {mean[i],
            magnitude[i],
            keywise[i],
            flushable[i],
            split_total[i],
            tied ? squares[i] : 0,
            tied ? split_spread[i] : 0,
            tied ? tilt[i] : 0,
            chains.empty() ? nullptr : &chains[i]};
  }
};

}  // namespace lastbit
