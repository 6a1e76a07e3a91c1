// The tight tier's test of rows whose scores are too large for their weights to be known.
#pragma once

#include "verify/ops/attention/budget/tile_budget.h"

namespace lastbit {

// A value beside its reference, and the limits that it must lie within.
struct Bracket {
  double kernel = 0;
  double reference = 0;
  double lowest = -INFINITY;
  double highest = INFINITY;

  double Allowance() const { return kernel < reference ? reference - lowest : highest - reference; }
};

// The default says nothing.
struct MeanRange {
  std::vector<Bracket> channels;
  Bracket gain = {1, 1};
  // Zeros would fail, and so would other numbers of the same kind.
  bool decides = false;
};

// epsilon of every key, laid out [position][kTileRows].
std::vector<float> ExponentErrorsOf(const TileBudget& budget);

// However wrong its scores are, a row's output is a mean of the values of the keys that may have
// weight. So along any direction w it lies between their least and their greatest g = w.v:
//
//   k_low min g - E  <=  w.o  <=  k_high max g + E
//
// The rounded weights sum to k, between (1 - u_w) pi_low - n eta and (1 + u_w) pi_high + n eta. pi
// is the keys' share beside the sink, and eta what one weight can lose to underflow. E holds the
// errors of accumulating and storing. w is each channel in turn, and for the gain the sum of
// v / |v|^2 over those keys, so that each has a g near 1 or above.
MeanRange MeanRangeOf(const TileBudget& budget, std::span<const float> exponents,
                      Dequantization form, int lane, std::span<const float> out);

}  // namespace lastbit
