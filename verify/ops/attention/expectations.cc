#include "verify/ops/attention/expectations.h"

#include "verify/ops/attention/budget/tile_budget.h"

namespace lastbit {
namespace {

// Each takes its share of the margin in Total(), so that they add up to it.
void StoreTerms(const Terms& terms, int64_t index, Expected& expected) {
  for (size_t i = 0; i < terms.values.size(); ++i)
    expected.terms[i].second[index] = terms.values[i] * (1 + kEvaluationError);
}

void StoreRow(const TileBudget& budget, int lane, const Format& lse_format, Expected& out,
              Expected& lse) {
  const int64_t row = budget.Oracle().Tile().rows[lane];
  const int width = budget.Oracle().Problem().value_width;
  lse.reference[row] = budget.ReferenceLse(lane);
  for (int channel = 0; channel < width; ++channel) {
    out.reference[row * width + channel] = budget.Reference(lane, channel);
  }
  if (out.allowance.empty()) return;

  const Terms lse_terms = budget.LseAllowance(lane, lse_format);
  StoreTerms(lse_terms, row, lse);
  lse.allowance[row] = lse_terms.Total();
  for (int channel = 0; channel < width; ++channel) {
    Terms terms = budget.Allowance(lane, channel);
    if (const std::optional<Fp8Output>& fp8 = budget.Oracle().Problem().fp8_out) {
      const double size = (std::fabs(budget.Reference(lane, channel)) + terms.Total()) / fp8->scale;
      const bool truncates = budget.Types().truncates_output;
      terms[Term::kOutputRounding] +=
          fp8->scale *
          std::max((truncates ? 2 : 1) * fp8->format.HalfUlp(size), size - fp8->format.Max());
    }
    StoreTerms(terms, row * width + channel, out);
    out.allowance[row * width + channel] = terms.Total();
  }
}

}  // namespace

std::optional<Dequantization> FormToExpect(const Case& source, const AttentionProblem& problem,
                                           Contract contract, const ExpectationSettings& settings,
                                           const std::function<CaseResult(Tier)>& judge) {
  if (!problem.keys.IsScaled() && !problem.values.IsScaled()) return std::nullopt;
  if (settings.form) contract.dequantization = {*settings.form};
  const std::vector<Dequantization> forms = DequantizationsToTry(contract, problem);
  if (forms.size() == 1 || source.Find("out") == nullptr || problem.Rows() == 0) {
    return forms.front();
  }
  return Parse<Dequantization>("dequantization",
                               judge(settings.tier.value_or(Tier::kTight)).dequantization);
}

Expectations ExpectAttention(const Case& source, const AttentionProblem& problem,
                             const Contract& contract, std::optional<Dequantization> form,
                             std::optional<Tier> tier, const Execution& execution) {
  const bool has_outputs = source.Find("out") != nullptr;
  const Format lse_format = has_outputs ? ResolveOutputs(source, problem).lse_format : kFp32;

  // With the axes of the case's own output, so that subtracting the two cannot broadcast.
  Expected out(OutShapeLikeCase(source, problem), tier.has_value());
  Expected lse({problem.tokens, problem.heads}, tier.has_value());
  if (tier) {
    for (const std::string& name : AllNames<Term>()) {
      out.terms.emplace_back(name, out.allowance);
      lse.terms.emplace_back(name, lse.allowance);
    }
  }
  const std::vector<RowTile> tiles = RowTiles(problem);
  ForEachTask(TileCosts(problem, tiles), execution, [&](int64_t i, int threads) {
    const TileBudget budget(problem, tiles[i], contract, form.value_or(Dequantization::kExact),
                            tier.value_or(Tier::kBound), threads);
    for (int lane = 0; lane < tiles[i].size; ++lane) StoreRow(budget, lane, lse_format, out, lse);
  });
  return {std::move(out), std::move(lse), form};
}

}  // namespace lastbit
