// The op `merge_states`.
#include "emulator/case/arrays.h"
#include "emulator/merge/merge_states.h"
#include "verify/engine/exclusion.h"
#include "verify/ops/attention/fields.h"
#include "verify/ops/merge/budget.h"
#include "verify/ops/merge/merge_symptoms.h"
#include "verify/ops/merge/merge_traits.h"
#include "verify/ops/merge/trials.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

CaseResult JudgeMerge(const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution, Expectations* kept) {
  RefuseExactTier(tier, "merge_states");
  const Contract& contract = profile.contract;
  const MergeProblem problem = ResolveMerge(source, contract.conventions.lse_base);
  const std::vector<float> out = ReadFloats(
      Shaped(source, "out", {problem.tokens, problem.heads, problem.width}, "tokens, heads, width"),
      "out");
  const std::vector<float> lse =
      source.Find("lse") != nullptr ? StoredLse(source, problem) : std::vector<float>();
  const Format lse_format = WideFormatOr(source, "lse", kFp32);
  const Output output = {"out", problem.out_format, "dim"};
  const int64_t merges =
      contract.pairwise_merge ? std::max<int64_t>(std::ssize(problem.parts) - 1, 1) : 1;

  ElementJudge judge(problem.tokens, problem.heads, kept);
  ParallelFor(problem.Rows(), execution.threads, [&](int64_t row) {
    std::vector<Ball> lses;
    for (const AttentionOutputs& part : problem.parts) lses.push_back({part.lse[row]});
    const MergeWeights merged = WeighParts(lses, problem.lse_base, merges, contract.exp_ulps);
    for (int64_t dim = 0; dim < problem.width; ++dim) {
      const int64_t i = row * problem.width + dim;
      if (merged.IsEmpty() && contract.empty_rows_unwritten) continue;
      if (merged.IsEmpty() && contract.empty_rows_nan && std::isnan(out[i])) continue;
      Ball sum;
      for (size_t part = 0; part < lses.size(); ++part) {
        if (MarksEmpty(lses[part].value)) continue;
        sum = sum + merged.weights[part] * Ball{problem.parts[part].out[i]};
      }
      sum = MaybeRounded(sum, kFp32);
      judge.Compare(output, row, dim, out[i], MaybeRounded(sum, problem.out_format));
    }
    if (!lse.empty()) JudgeLse(contract, lse_format, row, lse[row], merged.lse, judge);
  });
  CaseResult result = judge.Result();
  if (contract.reads_empty_parts) {
    SkipIfExcluded({{{"NaN in an empty part", RowsWithSpoiltPart(problem)}}}, result);
  }
  return result;
}

}  // namespace

Step MergeStep() {
  Step step;
  step.name = "merge_states";
  step.fields =
      JoinFields({TensorFields(FieldRole::kOperand, {"part_out", "part_lse", "prefix_out",
                                                     "prefix_lse", "suffix_out", "suffix_lse"}),
                  BorrowedFields({"lse_base"}),
                  {SettingField("lse_layout", "tokens-heads")},
                  BorrowedFields({"v_head_dim", "out", "lse"})});
  using enum FieldAxis;
  SetAxes(step.fields, {"part_out"}, {{kParts, kTokens, kHeads, kWidth}});
  SetAxes(step.fields, {"part_lse"}, {{kParts, kTokens, kHeads}, {kParts, kHeads, kTokens}});
  SetAxes(step.fields, {"prefix_out", "suffix_out"}, {{kTokens, kHeads, kWidth}});
  SetAxes(step.fields, {"prefix_lse", "suffix_lse"}, {{kTokens, kHeads}, {kHeads, kTokens}});
  step.essential = {{"part_out", "prefix_out"}, {"part_lse", "prefix_lse"}};
  step.describe = [](const Case& source, const Profile& profile) -> std::vector<Detail> {
    const MergeProblem problem = ResolveMerge(source, profile.contract.conventions.lse_base);
    return {
        {"rows", Text("{} of {}", Count(problem.tokens, "token"), Count(problem.heads, "head"))},
        {"parts", Text("{} of {} values", problem.parts.size(), problem.width)},
        {"LSE", Text("base {}, {}", Name(problem.lse_base), Name(problem.lse_layout))}};
  };
  step.emulate = [](const Case& source, const Profile& profile, const Execution&) {
    const MergeProblem problem = ResolveMerge(source, profile.contract.conventions.lse_base);
    const float empty_lse = ValueOf(profile.contract.empty_lse.front());
    return WithMerged(source, problem, MergeStates(problem, empty_lse));
  };
  JudgeAndExpectWith(JudgeMerge, step);
  step.measure = MergeSymptoms;
  step.families = MergeFamilies();
  step.sizes = MergeSizes();
  step.faults = MergeFaults();
  step.traits = &MergeTraitModel();
  return step;
}

}  // namespace lastbit
