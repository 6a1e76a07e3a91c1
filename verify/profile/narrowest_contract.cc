#include "verify/profile/narrowest_contract.h"

#include "emulator/attention/softmax_steps.h"
#include "verify/profile/clauses.h"

namespace lastbit {
namespace {

PromisedWeights WeightsOf(const Recipe& recipe) {
  for (const PromisedWeights weights : AllOf<PromisedWeights>()) {
    if (Name(weights) == Name(recipe.weight_type)) return weights;
  }
  // Queries in the cache's type make that the operands' type, and so the weights'.
  const QueryForm& query = recipe.query;
  const bool narrows = query.type != QueryType::kSame && query.type != QueryType::kMxfp4 &&
                       query.scale <= QueryScale::kTensor;
  return narrows ? PromisedWeights::kCache : PromisedWeights::kQuery;
}

PromisedRounding RoundingOf(Rounding mode) {
  return mode == Rounding::kTowardZero ? PromisedRounding::kTruncate : PromisedRounding::kNearest;
}

}  // namespace

Contract NarrowestContract(const Recipe& recipe, bool splits_recorded) {
  Contract contract;
  contract.units = {recipe.matrix_unit};
  // Queries with several scales are multiplied in fp32.
  if (recipe.query.type != QueryType::kSame && recipe.matrix_unit != MatrixUnit::kIeee) {
    contract.units.push_back(MatrixUnit::kIeee);
  }
  if (recipe.operand_type != ValueType::kSame) contract.units = AllOf<MatrixUnit>();
  contract.weights = WeightsOf(recipe);
  if (contract.weights == PromisedWeights::kFp32 && contract.units.size() == 1 &&
      recipe.matrix_unit != MatrixUnit::kIeee) {
    contract.units.push_back(MatrixUnit::kIeee);  // No matrix unit takes fp32 weights.
  }
  contract.weight_scale = std::max(std::ldexp(recipe.weight_scale, recipe.weight_offset), 1.0F);
  contract.normalized_weights = false;
  contract.rounded_denominator = recipe.sum_rounded || recipe.sum_terms == SumTerms::kMatrixUnit;
  if (recipe.tanh != TanhFunction::kChopped && recipe.tanh != TanhFunction::kApprox)
    contract.tanh_error = 0;
  // Tiles that begin elsewhere cut a row into one more.
  contract.min_tile = recipe.tile_origin == TileOrigin::kSplit ? recipe.tile : 1;
  contract.rescale_drift = recipe.rescale_exponent != Exponent::kDifference;
  contract.pairwise_merge = recipe.merge == Merge::kPairwise;
  contract.sink_in_maximum = recipe.sink == SinkStage::kStart || recipe.sink == SinkStage::kMaximum;
  if (recipe.split_plan == SplitPlan::kNone && !splits_recorded) contract.max_splits = 1;
  if (recipe.partial_type == ValueType::kFp32) contract.partials = PromisedPartials::kFp32;
  if (recipe.sink != SinkStage::kAfterRounding) contract.output_roundings = 1;

  contract.query = recipe.query;
  contract.weight_rounding = RoundingOf(recipe.weight_rounding);
  contract.output_rounding =
      std::max(RoundingOf(recipe.output_rounding), RoundingOf(recipe.merge_rounding));
  contract.exp_error = PolynomialExpError(recipe.exp_degree);
  // Scaling the weights down does what raising their maximum does.
  contract.max_headroom = recipe.max_headroom + std::max(-std::log2(recipe.weight_scale), 0.0F);
  if (recipe.merge_group > 0) contract.merge_levels = 2;

  contract.empty_rows_nan = recipe.empty_output != EmptyOutput::kZero;
  contract.empty_lse = {static_cast<PromisedEmptyLse>(recipe.empty_lse)};
  return contract;
}

Contract GenericContractFor(const Recipe& recipe) {
  return Loosened(Contract(), NarrowestContract(recipe));
}

}  // namespace lastbit
