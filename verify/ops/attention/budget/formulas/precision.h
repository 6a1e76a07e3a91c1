// What a contract means for one case's types, as plain numbers.
#pragma once

#include <array>

#include "numerics/format.h"

namespace lastbit {

// Each assumes more than the one before, and allows no more.
enum class BudgetMethod {
  kWorstCase,
  kQuadrature,  // Roundings to nearest add in quadrature.
  kMeasured,    // And chopping and rescaling follow the row's own partial sums and maxima.
};

inline constexpr double kU32 = kFp32.UnitRoundoff();

// The share of the largest term to which Ada's and Hopper's fp8 instructions chop the others.
inline constexpr double kNarrowChop = 0x1p-13;

// No matrix instruction takes fewer keys, so no kernel that uses one rescales more often.
inline constexpr int kSmallestMatrixTile = 16;

// The smallest normal operand that a matrix unit sees of a cache, with its scale.
struct SmallestNormal {
  double fixed = 0;
  double per_largest = 0;  // With group scales it is bounded by a multiple of the largest element.

  double Given(double largest) const { return fixed + per_largest * largest; }
};

// The errors of a running sum over keys.
struct ChainCost {
  double per_key = 0;
  double fixed = 0;
};

// What the units that chop lose of a long sum for each key, in the mean and as a share of the sum:
// half a quantum of each product, and half a last place of each block's result.
struct MeanLoss {
  double products = 0;
  double results = 0;
};

// Of a contract's matrix units.
struct UnitCosts {
  struct Dot {
    int block_length;
    double per_product;  // alpha
    double per_block;    // beta
  };
  std::array<Dot, 12> scores = {};  // Those that differ.
  int score_units = 0;
  ChainCost values;  // The worst.
};

struct Precision {
  Format weights = kFp32;
  double weight_roundoff = 0;       // u_w
  double weight_truncation = 0;     // What truncating adds to that, always downward.
  double weight_normal = 0;         // A weight below this share of the largest may be subnormal.
  bool rounds_top_weight = false;   // A split's top weight may not be a number of its type.
  bool flushes_weights = false;     // Such a weight may be dropped, and not just rounded.
  bool normalizes_weights = false;  // The largest may be the sum of all.
  double flush_below = 0;           // fp16 operands under this may be dropped; 0 if none are.
  double query_normal = 0;          // The smallest normal query element, with its scale.
  SmallestNormal key_normal;
  SmallestNormal value_normal;
  double exp_error = 0;  // Relative, for one exponential.

  bool narrow_scores = false;  // A unit may sum q.k in 13 bits.
  double value_chop = 0;       // The share of the largest term that a product p v may lose.
  UnitCosts units;
  UnitCosts wide_units;  // With fp32 adds in place of the 13-bit ones.
  MeanLoss wide_value_loss;
  ChainCost denominator_chain;
  MeanLoss denominator_loss;

  int qk_width = 0;
  double score_scale = 0;
  double softcap = 0;
  bool scaled_values = false;
  bool scale_for_each_value = false;
  Format out_format = kFp32;
  bool has_sinks = false;
  bool lse_has_sink = false;
  double lse_unit = 1;  // From natural logarithms to the LSE's base.

  // The contract's clauses, under their own names where they have no comment.
  bool rounded_denominator = false;
  bool rescale_drift = false;
  bool pairwise_merge = false;
  bool sink_in_maximum = false;
  bool narrows_partials = false;  // To the output's type.
  bool truncates_output = false;
  int min_tile = 1;
  int max_splits = 0;
  int output_roundings = 1;
  int merge_levels = 1;
  double weight_scale = 1;
  double max_headroom = 0;
  double tanh_error = 0;
  double polynomial_error = 0;  // `exp_error`

  // Whether a weight may take on its value's own scale before it is rounded.
  bool ScalesWeights() const { return scale_for_each_value && weights.Bits() > 8; }
};

// What subnormal operands add to the largest partial sum of q.k, given the largest elements: each
// aligns its block as if it were the smallest normal number.
inline double SubnormalLift(const Precision& precision, double query, double key) {
  return (query + precision.query_normal) * precision.key_normal.Given(key) +
         precision.query_normal * key;
}

}  // namespace lastbit
