// All that the allowances of one row need to know of its operands, as plain numbers.
#pragma once

#include <algorithm>
#include <cmath>

#include "verify/ops/attention/budget/formulas/row_arithmetic.h"

namespace lastbit {

// Sums over a row's keys.
struct KeySums {
  double shift = 0;           // C = sum c
  double underflow = 0;       // X = sum x
  double exponent_error = 0;  // sum p epsilon
  double score_error = 0;     // The part of that from accumulating q.k.
};

struct RowSums {
  int64_t keys = 0;  // Positions from the first that the row sees to the last.
  bool empty = true;
  double key_lse = -INFINITY;  // With no sink.
  double sink = -INFINITY;
  double top = 0;            // t: no maximum that the kernel can reach is above this.
  double top_weight = 0;     // The weight of that maximum.
  double weight_spread = 0;  // sqrt(sum m^2) over the tie classes. Not for the worst case.
  RowArithmetic arithmetic;
  KeySums totals;
  double mean_tilt = 0;        // sum p (the score's derivative by ln(sm_scale))
  double squared_weights = 0;  // sum p^2
  double largest_value = 0;    // In the row's tile.
  BudgetMethod method = BudgetMethod::kWorstCase;
  bool splits_known = false;
};

// One channel's partial sums of p v, and what chopping their terms can lose.
struct ValueChain {
  double highest;
  double lowest;   // As a magnitude.
  double largest;  // Terms included.
  double travel;   // The sum over runs of keys of |the run's sum|.
  double peaks;    // The same of the run's largest term.
  double lost_above;
  double lost_below;
  double deviation;
};

// Weighted over the keys alone, with no sink.
struct ChannelSums {
  double mean;         // nu = sum p v
  double magnitude;    // A = sum p |v|
  double keywise;      // U = sum ((1 + u_w) c + x) |v|
  double flushable;    // The part of A + U whose values a matrix unit may drop.
  double split_total;  // P = the sum over splits of |their share of nu|; A if not known.
  // Not for the worst case.
  double squares;           // Q = sum p (the weight of its tie class) v^2
  double split_spread;      // R: like P, but in quadrature between tie classes.
  double tilt;              // nu's derivative by ln(sm_scale).
  const ValueChain* chain;  // Null unless measured.
};

// The sink as far as magnitudes go. Beyond 200 above the keys, fp32 gives zeros either way.
inline double EffectiveSink(double sink, double key_lse) { return std::min(sink, key_lse + 200); }

// What subnormal weights and values add to a row's largest partial sum, since each aligns its block
// as if it were the smallest normal number.
inline double ValueLift(const Precision& precision, const RowSums& sums) {
  const double weight = sums.top_weight + sums.totals.shift;
  const double value_normal = precision.value_normal.Given(sums.largest_value);
  const double weight_normal =
      precision.weight_normal * std::max(weight, precision.normalizes_weights ? 1.0 : 0.0);
  return std::min(weight_normal, Pow2(precision.weights.fraction_bits + 1)) *
             (sums.largest_value + value_normal) +
         std::min(weight, 1 + sums.totals.shift) * value_normal;
}

// A power of two that is about the largest value.
inline double ValueUnit(double largest_value) { return Pow2(kFp32.StoredExponent(largest_value)); }

}  // namespace lastbit
