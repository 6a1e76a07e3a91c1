// How much rounding a contract allows on the way through one row, before any value is looked at.
// Symbols are those of docs/budgets.md, which derives every count.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "verify/ops/attention/budget/formulas/precision.h"
#include "verify/ops/attention/budget/formulas/terms.h"

namespace lastbit {

// Scales come one to a block of 32 at the finest, so a dot product has at most that many pieces.
inline constexpr int kSmallestScaleGroup = 32;

// Lazy rescaling lets weights grow to 2^8 before it moves the maximum.
inline constexpr double kLazyHeadroom = 8 * std::numbers::ln2;

// Two divisions (a split's and the merge's) of 2 ulp each, and a product with each of a cache
// scale, a merge weight and a sink factor; the operand's own scale and product round once each.
inline constexpr double kRoundingsOutsideChain = 2 * 4 + 3 + 2;

// What `pairwise_merge` allows when splits are not recorded: this many, or more if that long.
inline constexpr double kPairwiseSplits = 32;
inline constexpr double kPairwiseSplitLength = 64;

// What the order of a row's scores shows.
struct RowOrder {
  double rises = 0;       // How often a running maximum can rise.
  double occupancy = 1;   // The mean share of the whole weight in a running sum.
  double score_size = 0;  // Of the running maximum, in the mean over the weights.
  double ties = 1;        // sqrt(sum m^2) over the tie classes of the weights.
};

struct RowArithmetic {
  double score_sum = 0;          // kappa_s: of the largest partial sum of q.k
  double value_chain = 0;        // kappa_v: of the largest partial sum of p v
  double value_once = 0;         // kappa_1: of sum p |v|
  double denominator = 0;        // kappa_l: of sum p
  double exponentials = 0;       // Of each weight, from its own exp and every factor applied later.
  double maximum_roundings = 0;  // rho: roundings the size of a score in a weight's exponent
  double merge_steps = 0;        // S: how often a running LSE is rounded.
  double merge_roundings = 0;    // What those roundings add up to, in roundings.
  double log_range = 0;          // Lambda: bounds the log of any denominator
  double partial_roundoff = 0;   // u_p, or 0 if no partial output is narrowed.

  // Only where measured.
  double wide_score_sum = 0;      // kappa_s of the units that sum in more than 13 bits
  double wide_value_chain = 0;    // Their kappa_v.
  double block_loss = 0;          // The mean of truncating the partial sums of p v, as their share.
  double unshared = 0;            // Between two accumulators, or one and the denominator.
  double rescaling = 0;           // eta: of the factors that act on whole partial sums
  double tied_share = 1;          // Of their worst case, what a long row of roundings reaches.
  double denominator_excess = 0;  // kappa_l, for a denominator that comes out too large
};

// A row sees no position of its request's list outside [begin, end).
struct RowKeys {
  int64_t begin;
  int64_t end;
  const int64_t* split_starts;  // Of the request, as recorded.
  int64_t splits;
};

// m alpha + b beta for m products in b blocks, and an add for each piece.
inline double WorstDot(const UnitCosts& units, int width, int products) {
  const auto runs = [&](int length) { return std::min(products, (width + length - 1) / length); };
  double worst = 0;
  for (int unit = 0; unit < units.score_units; ++unit) {
    const UnitCosts::Dot& error = units.scores[unit];
    // The latent and rope parts may each end in a short block.
    const int blocks = std::min(products, runs(error.block_length) + 1);
    worst = std::max(worst, products * error.per_product + blocks * error.per_block);
  }
  return worst + runs(kSmallestScaleGroup) * kU32;
}

// The splits of one row.
struct SplitShape {
  bool known;
  double count;    // Or the most there can be.
  double longest;  // Or the whole row.
};

inline SplitShape SplitShapeOf(const Precision& precision, const RowKeys& span) {
  const int64_t* starts = span.split_starts;
  const auto keys = static_cast<double>(span.end - span.begin);
  if (span.splits == 0) {
    const double limit = precision.max_splits > 0 ? precision.max_splits : INFINITY;
    return {precision.max_splits == 1, std::min(keys, limit), keys};
  }
  int64_t longest = 0;
  for (int64_t i = 0; i < span.splits; ++i) {
    const int64_t end = i + 1 < span.splits ? std::min(starts[i + 1], span.end) : span.end;
    longest = std::max(longest, end - std::max(starts[i], span.begin));
  }
  return {true, static_cast<double>(span.splits), static_cast<double>(longest)};
}

// A merge costs a product and an add for each split. When the splits are not known, each new one
// also takes a key out of a split's own chain.
inline double ChainError(const ChainCost& cost, const SplitShape& splits) {
  if (splits.known) return cost.per_key * splits.longest + 2 * kU32 * splits.count;
  return cost.per_key * splits.longest + std::max(2 * kU32 - cost.per_key, 0.0) * splits.count;
}

// The share of their worst case that `count` roundings reach together, if they are independent but
// for the ties among the weights.
inline double SettledShare(double count, const RowOrder& order) {
  return std::min(kDeviations * kUniformDeviation * std::max(order.ties, 1 / std::sqrt(count)),
                  1.0);
}

// The factors that rescale a sum differ from 1 only where the maximum rises, but for their drift:
//
//   eta = (rises + S) e + (matrix tiles + 1) u (the maximum's size) + S' u (that size + Lambda)
//
// with S' the part of S that independent roundings reach. A running denominator holds only
// `occupancy` of the whole on average, so that much of the worst case counts. Of that, the mean
// chop always counts, and the rest as far as the weights tie.
inline void MeasureArithmetic(const Precision& precision, const SplitShape& splits,
                              double matrix_tiles, const RowOrder& order, RowArithmetic& row) {
  const double e = precision.exp_error;
  const double factors =
      std::min(row.exponentials - 2 * e, (order.rises + row.merge_steps + 1) * e);
  const double drifts = row.maximum_roundings - 1 - row.merge_steps;
  row.merge_roundings = row.merge_steps * SettledShare(row.merge_steps, order);
  row.rescaling = factors + kU32 * (drifts * order.score_size +
                                    row.merge_roundings * (order.score_size + row.log_range));
  row.exponentials = 2 * e;  // The key's own, and its split's weight in the merge.
  row.maximum_roundings = 1;
  row.unshared = 1.5 * (std::min(matrix_tiles, order.rises) + 1) * e;

  const ChainCost& values = precision.wide_units.values;
  row.wide_value_chain = std::expm1(ChainError(values, splits));
  row.value_once = std::expm1(values.fixed + kRoundingsOutsideChain * kU32);
  row.block_loss = splits.longest * precision.wide_value_loss.results;

  const ChainCost& sums = precision.denominator_chain;
  const MeanLoss& loss = precision.denominator_loss;
  const double worst = ChainError(sums, splits) * order.occupancy;
  const double mean =
      std::min(splits.longest * (loss.products + loss.results) * order.occupancy, worst);
  row.tied_share = SettledShare(splits.longest, order);
  const double scatter = (worst - mean) * row.tied_share;
  const double once = sums.fixed + 2 * kU32;
  row.denominator = std::min(row.denominator, std::expm1(mean + scatter + once));
  row.denominator_excess = std::expm1(worst * row.tied_share + once);
}

// `products` elements of the row's query are not zero. `order` is null unless the method is
// kMeasured.
inline RowArithmetic ArithmeticOf(const Precision& precision, RowKeys span, int products,
                                  const RowOrder* order) {
  // The kernel's first tile may begin before the first key that the row sees.
  span.begin -=
      std::min<int64_t>(span.begin, std::max(precision.min_tile, kSmallestMatrixTile) - 1);
  const int64_t visible = span.end - span.begin;
  const SplitShape splits = SplitShapeOf(precision, span);
  const auto tiles = [&](int tile) { return std::ceil(splits.longest / tile); };
  const double matrix_tiles = tiles(std::max(precision.min_tile, kSmallestMatrixTile));
  // The factors that one key's weight meets: one for each later tile, and each step of the merge.
  const double factors =
      std::min(tiles(precision.min_tile) + splits.count, static_cast<double>(visible) + 1);
  // Two accumulators may reach the same maximum by different factors: at most three for two tiles.
  const double unshared = 1.5 * (matrix_tiles + 1) * precision.exp_error;

  RowArithmetic row;
  row.score_sum = std::expm1(WorstDot(precision.units, precision.qk_width, products));
  const ChainCost& values = precision.units.values;
  row.value_chain = std::expm1(ChainError(values, splits));
  row.value_once = std::expm1(values.fixed + unshared + kRoundingsOutsideChain * kU32);
  const ChainCost& either = precision.denominator_chain;
  row.denominator = std::expm1(ChainError(either, splits) + either.fixed + unshared + 2 * kU32);

  row.exponentials = (factors + 1) * precision.exp_error;
  if (precision.pairwise_merge) {
    const double unrecorded = std::max(kPairwiseSplits, splits.longest / kPairwiseSplitLength);
    row.merge_steps = splits.known ? splits.count : std::min(splits.count, unrecorded);
  }
  row.merge_roundings = row.merge_steps;
  row.maximum_roundings = 1 + row.merge_steps;
  if (precision.rescale_drift)
    row.maximum_roundings += matrix_tiles + (splits.known ? splits.count : 1);
  row.log_range =
      std::log(static_cast<double>(visible + 1) * precision.weight_scale) + kLazyHeadroom;

  // Narrowing a lone partial and then the same value again is one rounding, unless a factor comes
  // in between.
  const bool lone =
      splits.known && splits.count <= 1 && !precision.has_sinks && !precision.scaled_values;
  if (precision.narrows_partials && !lone) {
    row.partial_roundoff = precision.merge_levels * precision.out_format.UnitRoundoff();
  }
  if (order != nullptr) {
    row.wide_score_sum = std::expm1(WorstDot(precision.wide_units, precision.qk_width, products));
    MeasureArithmetic(precision, splits, matrix_tiles, *order, row);
  }
  return row;
}

// The error of forming, storing and converting one LSE, in natural-log units. `magnitude` bounds
// every score and logarithm that goes into it.
inline double LseFormationError(double magnitude, double log_range) {
  return kU32 * (6 * magnitude + 8 * log_range);
}

}  // namespace lastbit
