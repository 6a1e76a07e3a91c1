#include "verify/ops/attention/judge.h"

#include <algorithm>

#include "verify/ops/attention/blind_rows.h"
#include "verify/ops/attention/cpu_judge.h"
#include "verify/ops/attention/cuda/cuda_judge.h"
#include "verify/ops/attention/pools.h"

namespace lastbit {
namespace {

void CountBlindRows(const AttentionProblem& problem, std::span<const JudgedRow> rows,
                    Judgement& judgement) {
  for (int64_t index = 0; index < std::ssize(problem.requests); ++index) {
    const Request& request = problem.requests[index];
    RowTally own;
    for (const JudgedRow& row :
         rows.subspan(request.first_token * problem.heads, request.tokens * problem.heads)) {
      own.Add(row.live, row.sees_zeros);
    }
    judgement.rows.AddPart(index, own);
  }
}

}  // namespace

double Judgement::WorstRatio() const {
  double worst = 0;
  for (const Tally& tally : tallies) worst = std::max(worst, tally.worst.ratio);
  return worst;
}

OutputRules OutputRulesOf(const AttentionProblem& problem, const StoredOutputs& outputs,
                          const Contract& contract) {
  OutputRules rules;
  if (problem.fp8_out) rules = {true, problem.fp8_out->format, problem.fp8_out->scale};
  rules.has_lse = !outputs.lse.empty();
  rules.lse_format = outputs.lse_format;
  rules.empty_rows_nan = contract.empty_rows_nan;
  rules.empty_rows_unwritten = contract.empty_rows_unwritten;
  rules.exact_sink_lse =
      contract.exact_sink_lse && problem.lse_base == LseBase::kE && outputs.lse_format == kFp32;
  rules.empty_lse.fill(ValueOf(contract.empty_lse.front()));
  size_t marks = 1;
  for (const PromisedEmptyLse mark : contract.empty_lse) {
    if (std::ranges::count(rules.empty_lse, ValueOf(mark)) == 0)
      rules.empty_lse.at(marks++) = ValueOf(mark);
  }
  return rules;
}

std::unique_ptr<TileJudge> MakeJudge(const AttentionProblem& problem, const StoredOutputs& outputs,
                                     const Gpu* gpu) {
  if (gpu != nullptr) return MakeCudaJudge(*gpu, problem, outputs);
  RequireOnHost(problem, outputs);
  return MakeCpuJudge(problem, outputs);
}

Judgement Judge(const TileJudge& judge, std::span<const RowTile> tiles, const Standard& standard,
                const Execution& execution) {
  const AttentionProblem& problem = judge.Problem();
  JudgedRows judged = judge.JudgeRows(tiles, standard, execution);
  Judgement& total = judged.judgement;
  total.trends = judged.fits.whole;
  if (TestsPools(problem, standard) && !total.Failed())
    JudgePools(judge, tiles, standard, execution.threads, judged);
  if (TestsPools(problem, standard) && !total.Failed())
    JudgeBlindRows(problem, tiles, judge.Outputs(), standard, execution.threads, judged.rows,
                   total);
  CountBlindRows(problem, judged.rows, total);
  return std::move(total);
}

const Gpu* GpuHolding(const AttentionProblem& problem, const StoredOutputs& outputs) {
  const auto holding = [](const RowAddresses& rows) {
    return rows.gpu != nullptr || !rows.rest ? rows.gpu : rows.rest->gpu;
  };
  for (const RowSource* source : {&problem.queries, &problem.keys, &problem.values, &outputs.out}) {
    for (const RowPart& part : source->parts) {
      const Gpu* gpu = holding(part.rows);
      if (gpu == nullptr && part.group_scales) gpu = holding(part.group_scales->rows);
      if (gpu != nullptr) return gpu;
    }
  }
  return nullptr;
}

void RequireOnHost(const AttentionProblem& problem, const StoredOutputs& outputs) {
  if (GpuHolding(problem, outputs) != nullptr) Refuse("this case needs its tensors in host memory");
}

}  // namespace lastbit
