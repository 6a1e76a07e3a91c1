#include "verify/ops/attention/budget/tile_budget.h"

#include "verify/ops/attention/budget/value_chains.h"
#include "verify/ops/attention/budget/value_sums.h"

namespace lastbit {

TilePasses::TilePasses(const AttentionProblem& problem, const RowTile& tile,
                       const Contract& contract, Dequantization form, BudgetMethod method,
                       int threads)
    : types_(PrecisionOf(contract, problem)),
      oracle_(problem, tile, form, types_.flush_below, threads),
      ties_(method == BudgetMethod::kWorstCase
                ? std::nullopt
                : std::optional<WeightTies>(std::in_place, oracle_, types_.weights)),
      keys_(oracle_, types_, method == BudgetMethod::kMeasured ? &*ties_ : nullptr),
      summed_(SumValues(oracle_, keys_, types_, ties_ ? &*ties_ : nullptr)) {
  summed_.method = method;
  for (int lane = 0; lane < tile.size; ++lane) {
    summed_.rows[lane] = {tile.SpanOf(lane).Size(),
                          oracle_.IsEmpty(lane),
                          oracle_.KeyLse(lane),
                          oracle_.Sink(lane),
                          keys_.Top(lane),
                          keys_.TopWeight(lane),
                          ties_ ? ties_->WeightRootSumSquare(lane) : INFINITY,
                          keys_.Arithmetic(lane),
                          summed_.keys.Of(lane),
                          oracle_.MeanTilt(lane),
                          oracle_.SquaredWeights(lane),
                          summed_.largest_value,
                          method,
                          summed_.splits_known};
  }
  ties_.reset();  // They are large, and nothing later asks for them.
  if (method == BudgetMethod::kMeasured) {
    summed_.chains = MeasureValueChains(oracle_, types_, summed_);
  }
}

BudgetMethod MethodOf(Tier tier, const Contract& contract, const AttentionProblem& problem) {
  if (tier != Tier::kTight) return BudgetMethod::kWorstCase;
  const bool fp8 =
      problem.query_format.Bits() <= 8 || PromisedWeightFormat(contract, problem).Bits() <= 8;
  return fp8 ? BudgetMethod::kMeasured : BudgetMethod::kQuadrature;
}

}  // namespace lastbit
