#include "verify/ops/attention/budget/precision.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "numerics/matrix_error.h"

namespace lastbit {
namespace {

bool IsNarrow(MatrixUnit unit, const Format& operands) {
  return AccumulationErrorOf(unit, operands).per_product >= kNarrowChop;
}

bool HasNarrowUnit(const Contract& contract, const Format& operands) {
  return std::ranges::any_of(contract.units,
                             [&](MatrixUnit unit) { return IsNarrow(unit, operands); });
}

// With fp32 adds in place of the 13-bit units, since a kernel may move their sums into fp32.
std::vector<MatrixUnit> WideUnits(const Contract& contract, const Format& operands) {
  std::vector<MatrixUnit> units = contract.units;
  std::ranges::replace_if(
      units, [&](MatrixUnit unit) { return IsNarrow(unit, operands); }, MatrixUnit::kIeee);
  return units;
}

// alpha + beta / (the block's length) for each key, and each tile's share.
ChainCost WorstChain(const Contract& contract, std::span<const MatrixUnit> units,
                     const Format& operands) {
  ChainCost worst;
  for (const MatrixUnit unit : units) {
    const AccumulationError error = AccumulationErrorOf(unit, operands);
    const bool scalar = error.block_length == 1;
    const double tile = std::max(contract.min_tile, scalar ? 1 : kSmallestMatrixTile);
    // Each tile is rescaled once. On a matrix unit it may also end in a short block, and be summed
    // apart and then added.
    const double per_tile = scalar ? kU32 : 2 * kU32 + error.per_block;
    const double per_key =
        error.per_product + error.per_block / error.block_length + per_tile / tile;
    worst = {std::max(worst.per_key, per_key), std::max(worst.fixed, per_key + per_tile)};
  }
  return worst;
}

UnitCosts CostsOf(const Contract& contract, std::span<const MatrixUnit> score_units,
                  const Format& queries, std::span<const MatrixUnit> value_units,
                  const Format& weights) {
  UnitCosts costs;
  static_assert(NamesOf(MatrixUnit{}).size() <= UnitCosts().scores.size());
  for (const MatrixUnit unit : score_units) {
    const AccumulationError error = AccumulationErrorOf(unit, queries);
    const auto is_same = [&](const UnitCosts::Dot& dot) {
      return dot.block_length == error.block_length && dot.per_product == error.per_product &&
             dot.per_block == error.per_block;
    };
    if (std::ranges::any_of(costs.scores, is_same)) continue;
    costs.scores[costs.score_units++] = {error.block_length, error.per_product, error.per_block};
  }
  costs.values = WorstChain(contract, value_units, weights);
  return costs;
}

// Of the scales that serve a whole tensor or head.
double LargestScale(const RowPart& part) {
  if (!part.group_scales || !part.HasScalesFor(ScaleReach::kHead)) {
    return std::fabs(part.scale.value_or(1));
  }
  float largest = 0;
  for (int64_t head = 0; head < part.group_scales->rows.heads; ++head) {
    largest = std::max(largest, std::fabs(part.ScaleOfRow(head)));
  }
  return largest;
}

// Beside an operand of a wider format, the elements are widened to that format first.
SmallestNormal SmallestNormalOf(const RowSource& source, const Format& partner) {
  SmallestNormal normal;
  for (const RowPart& part : source.parts) {
    const double scale = LargestScale(part);
    if (partner.Bits() > std::max(part.format.Bits(), 8)) {
      normal.fixed = std::max(normal.fixed, partner.MinNormal() * std::max(scale, 1.0));
    } else if (part.group_scales && !part.HasScalesFor(ScaleReach::kHead)) {
      normal.per_largest = Pow2(part.format.fraction_bits);
    } else {
      normal.fixed = std::max(normal.fixed, part.format.MinNormal() * scale);
    }
  }
  return normal;
}

// Sums are fp32 even beside fp8 weights, on the vector unit or as a 16-bit product with ones.
ChainCost DenominatorChain(const Contract& contract) {
  const ChainCost sums = WorstChain(contract, contract.units, kBf16);
  return {std::max(sums.per_key, kU32 * (1 + 1.0 / contract.min_tile)), sums.fixed};
}

MeanLoss WorstMeanLoss(std::span<const MatrixUnit> units, const Format& operands) {
  // fp32 adds lose the terms under half a last place, and round the others without bias.
  MeanLoss worst = {kU32 / 2, 0};
  for (const MatrixUnit unit : units) {
    const AccumulationError error = AccumulationErrorOf(unit, operands);
    const double result = std::max(error.per_block - error.per_product, 0.0);
    worst.results = std::max(worst.results, result / 2 / error.block_length);
  }
  return worst;
}

void SetUnits(const Contract& contract, const Format& queries, Precision& precision) {
  const Format& weights = precision.weights;
  precision.narrow_scores = HasNarrowUnit(contract, queries);
  precision.value_chop = HasNarrowUnit(contract, weights) ? kNarrowChop : kU32;
  precision.units = CostsOf(contract, contract.units, queries, contract.units, weights);
  const std::vector<MatrixUnit> wide = WideUnits(contract, weights);
  precision.wide_units = CostsOf(contract, WideUnits(contract, queries), queries, wide, weights);
  precision.wide_value_loss = WorstMeanLoss(wide, weights);
  precision.denominator_chain = DenominatorChain(contract);
  precision.denominator_loss = WorstMeanLoss(
      contract.rounded_denominator ? contract.units : std::vector{MatrixUnit::kIeee}, kBf16);
}

void CopyClauses(const Contract& contract, Precision& precision) {
  precision.rounded_denominator = contract.rounded_denominator;
  precision.rescale_drift = contract.rescale_drift;
  precision.pairwise_merge = contract.pairwise_merge;
  precision.sink_in_maximum = contract.sink_in_maximum;
  precision.min_tile = contract.min_tile;
  precision.max_splits = contract.max_splits;
  precision.output_roundings = contract.output_roundings;
  precision.merge_levels = contract.merge_levels;
  precision.weight_scale = contract.weight_scale;
  precision.max_headroom = contract.max_headroom;
  precision.tanh_error = contract.tanh_error;
  precision.narrows_partials = contract.partials == PromisedPartials::kOutput;
  precision.truncates_output = contract.output_rounding == PromisedRounding::kTruncate;
  precision.polynomial_error = contract.exp_error;
}

}  // namespace

Precision PrecisionOf(const Contract& contract, const AttentionProblem& problem) {
  const auto flushes = [&](const Format& format) {
    return format == kFp16 &&
           std::any_of(contract.units.begin(), contract.units.end(), [&](MatrixUnit unit) {
             return AccumulationErrorOf(unit, format).flushes_subnormals;
           });
  };
  Precision precision;
  const Format weights = precision.weights = PromisedWeightFormat(contract, problem);
  precision.weight_roundoff = weights.UnitRoundoff();
  if (contract.weight_rounding == PromisedRounding::kTruncate) {
    precision.weight_truncation = precision.weight_roundoff;
  }
  precision.weight_normal = weights.MinNormal() / contract.weight_scale;
  precision.scale_for_each_value = problem.values.parts.front().HasScalesFor(ScaleReach::kRow);
  precision.rounds_top_weight =
      contract.max_headroom != 0 || precision.ScalesWeights() ||
      RoundTo(static_cast<float>(contract.weight_scale), weights, Rounding::kNearestEven,
              Overflow::kSaturate) != contract.weight_scale;
  precision.flushes_weights = flushes(weights);
  precision.normalizes_weights = contract.normalized_weights && weights.Bits() == 16;
  precision.flush_below = flushes(problem.query_format) ? kFp16.MinNormal() : 0;
  precision.query_normal = SmallestNormalOf(problem.queries, problem.query_format).fixed;
  precision.key_normal = SmallestNormalOf(problem.keys, problem.query_format);
  precision.value_normal = SmallestNormalOf(problem.values, weights);
  precision.exp_error = contract.exp_ulps * 2 * kU32;
  SetUnits(contract, problem.query_format, precision);
  CopyClauses(contract, precision);
  precision.qk_width = problem.qk_width;
  precision.score_scale = problem.score.scale;
  precision.softcap = problem.score.softcap;
  precision.scaled_values = problem.values.IsScaled();
  precision.out_format = problem.out_format;
  precision.has_sinks = !problem.sinks.empty();
  precision.lse_has_sink = precision.has_sinks && problem.lse_sink == LseSink::kIncluded;
  precision.lse_unit = problem.lse_base == LseBase::kTwo ? std::numbers::log2e : 1;
  return precision;
}

}  // namespace lastbit
