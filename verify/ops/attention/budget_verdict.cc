#include "verify/ops/attention/budget_verdict.h"

#include <cmath>
#include <optional>

#include "support/gpu.h"
#include "verify/engine/spread.h"
#include "verify/ops/attention/budget_report.h"
#include "verify/ops/attention/widening.h"

namespace lastbit {
namespace {

// A kernel that rounded its cache to infinity would have no finite output to judge. Only fp16 is
// narrow enough for that to happen to values that fp32 holds.
void DropOverflowingForms(const TileJudge& judge, std::span<const RowTile> tiles,
                          const Contract& contract, std::vector<Dequantization>& forms,
                          int threads) {
  if (judge.Problem().query_format != kFp16) return;
  std::vector<Dequantization> finite = forms;
  std::erase_if(finite, [&](Dequantization form) {
    return !judge.IsFinite(tiles, {contract, form, Tier::kBound}, threads);
  });
  if (!finite.empty()) forms = finite;
}

// A wrong form costs a whole pass over the case, so a few tiles choose which to try first.
std::vector<Dequantization> LikeliestFormsFirst(const TileJudge& judge,
                                                std::span<const RowTile> tiles,
                                                const Contract& contract, Tier tier, int threads) {
  std::vector<Dequantization> forms = DequantizationsToTry(contract, judge.Problem());
  if (forms.size() > 1) DropOverflowingForms(judge, tiles, contract, forms, threads);
  if (forms.size() == 1) return forms;
  std::vector<const RowTile*> with_keys;
  for (const RowTile& tile : tiles) {
    if (tile.length > 0) with_keys.push_back(&tile);
  }
  // Spread out, since the first tiles may all be of one token whose list holds nothing but holes.
  constexpr int64_t kSampleSize = 4;
  std::vector<RowTile> sample;
  for (const int64_t i : Spread(std::ssize(with_keys), kSampleSize))
    sample.push_back(*with_keys[i]);
  std::array<double, NamesOf(Dequantization{}).size()> ratios = {};
  for (const Dequantization form : forms) {
    const Judgement judged = Judge(judge, sample, {contract, form, tier}, {threads});
    double& total = ratios[static_cast<size_t>(form)];
    for (const float ratio : judged.row_ratios) total += std::isfinite(ratio) ? ratio : 0;
  }
  std::stable_sort(forms.begin(), forms.end(), [&](Dequantization a, Dequantization b) {
    return ratios[static_cast<size_t>(a)] < ratios[static_cast<size_t>(b)];
  });
  return forms;
}

std::string_view FormulaOf(Dequantization form) {
  constexpr std::array kFormulas = {"x * s", "r(x * s)", "r(x * r(s))"};
  return kFormulas[static_cast<size_t>(form)];
}

CaseResult VerdictOfOneJudge(const AttentionProblem& problem, const StoredOutputs& outputs,
                             const Contract& contract, Tier tier, const Execution& execution) {
  const std::vector<RowTile> tiles = RowTiles(problem);
  const std::unique_ptr<TileJudge> judge = MakeJudge(problem, outputs, execution.gpu);
  const std::vector<Dequantization> forms =
      LikeliestFormsFirst(*judge, tiles, contract, tier, execution.threads);
  std::optional<Judgement> best;
  Dequantization best_form = forms.front();
  for (const Dequantization form : forms) {
    Judgement judged = Judge(*judge, tiles, {contract, form, tier}, execution);
    if (!best || judged.WorstRatio() < best->WorstRatio()) {
      best = std::move(judged);
      best_form = form;
    }
    if (!best->Failed()) break;
  }

  const int64_t ranged_rows = best.value().ranged_rows;
  CaseResult result =
      BudgetReport(problem, outputs, {contract, best_form, tier}, std::move(best.value()));
  result.judge = judge->Kind();
  if (result.judge == JudgeKind::kCuda && ranged_rows > 0) {
    result.notes.push_back(Text("The CPU tested the range of {} that no other test could judge.",
                                Count(ranged_rows, "row")));
  }
  if (problem.keys.IsScaled() || problem.values.IsScaled()) result.dequantization = Name(best_form);
  if (forms.size() > 1) {
    result.notes.push_back(Text("The {} dequantisation is '{}': {}.",
                                result.verdict == Verdict::kFail ? "closest" : "fitting",
                                Name(best_form), FormulaOf(best_form)));
  }
  if (result.verdict == Verdict::kFail && GpuHolding(problem, outputs) == nullptr) {
    const Standard standard{contract, best_form, tier};
    if (auto note = WideningNote(problem, tiles, outputs, standard, execution.Unwatched())) {
      result.notes.push_back(std::move(*note));
    }
  }
  return result;
}

}  // namespace

CaseResult BudgetVerdict(const AttentionProblem& problem, const StoredOutputs& outputs,
                         const Contract& contract, Tier tier, const Execution& execution) {
  try {
    return VerdictOfOneJudge(problem, outputs, contract, tier, execution);
  } catch (const OutOfGpuMemory&) {
    CaseResult result = VerdictOfOneJudge(problem, outputs, contract, tier,
                                          {execution.threads, execution.progress});
    result.notes.emplace_back(
        "The GPU had too little free memory for this case, so the CPU judged it.");
    return result;
  }
}

}  // namespace lastbit
