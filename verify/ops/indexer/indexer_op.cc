// The op `indexer_logits`.
#include "emulator/case/arrays.h"
#include "emulator/indexer/replay.h"
#include "verify/engine/element_judge.h"
#include "verify/ops/indexer/budget.h"
#include "verify/ops/indexer/trials.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

// Working out an allowance is slow, so a row that has failed this often is not searched further.
constexpr int64_t kMostFailures = 64;

// So that a passing row's worst ratio is against a true allowance.
constexpr int64_t kAlwaysWorkedOut = 2;

// Returns whether the row has more suspects than were counted.
bool JudgeRow(const LogitBudget& budget, const Output& output, int64_t token, const KeySpan& span,
              const float* logits, ElementJudge& judge) {
  std::vector<std::pair<double, int64_t>> suspects;  // Minus the ratio, and the position.
  int64_t over = 0;
  int64_t clearest = 0;  // The logit that zeros would miss by most.
  double clearest_margin = -INFINITY;
  for (int64_t position = 0; position < span.Length(); ++position) {
    const Ball narrowed = budget.Narrowed(position);
    const double ratio = Ratio(logits[position] - narrowed.value, narrowed.radius);
    suspects.emplace_back(-ratio, position);
    over += ratio > 1 ? 1 : 0;
    const double margin = Ratio(narrowed.value, narrowed.radius);
    if (margin <= clearest_margin) continue;
    clearest = position;
    clearest_margin = margin;
  }
  const int64_t wanted = std::min(std::max(over, kAlwaysWorkedOut), span.Length());
  std::partial_sort(suspects.begin(), suspects.begin() + wanted, suspects.end());
  int64_t worked_out = 0;
  int64_t failures = 0;
  const auto work_out = [&](int64_t position) {
    const Ball logit = budget.Logit(position);
    judge.Compare(output, token, span.begin + position, logits[position], logit);
    failures += Ratio(logits[position] - logit.value, logit.radius) > 1 ? 1 : 0;
    ++worked_out;
  };
  if (wanted > 0) work_out(clearest);
  int64_t next = 0;
  for (; next < wanted && (failures < kMostFailures || !judge.Failed(token)); ++next) {
    if (suspects[next].second != clearest) work_out(suspects[next].second);
  }
  judge.Accept(token, span.Length() - worked_out);
  return next < over;
}

std::vector<Detail> Describe(const Case& source, const Profile&) {
  const IndexerProblem problem = ResolveIndexer(source);
  int64_t longest = 0;
  for (const KeySpan& span : problem.spans) longest = std::max(longest, span.Length());
  return {{"rows", Text("{} of {}", Count(problem.tokens, "token"), Count(problem.heads, "head"))},
          {"key", Text("{} {} with one fp32 scale", problem.width, problem.operands.name)},
          {"layout",
           problem.page_size == 0 ? "contiguous" : Text("planar pages of {}", problem.page_size)},
          {"spans", Text("up to {}", Count(longest, "key"))}};
}

CaseResult JudgeLogits(const Case& source, const Profile& profile, Tier tier,
                       const Execution& execution) {
  const IndexerProblem problem = ResolveIndexer(source);
  const std::vector<float> logits = ReadFloats(source.Require("logits"), "logits");
  const Output output = {"logits", problem.out_format, "key"};
  ElementJudge judge(problem.tokens);
  if (tier == Tier::kExact) {
    const std::vector<float> replay =
        ReplayIndexer(problem, RequireIndexerRecipe(profile), execution);
    for (int64_t token = 0; token < problem.tokens; ++token) {
      for (int64_t key = problem.spans[token].begin; key < problem.spans[token].end; ++key) {
        const int64_t i = token * problem.columns + key;
        judge.CompareBits(output, token, key, logits[i], replay[i]);
      }
    }
    return judge.Result();
  }
  const IndexerOracle oracle(problem, execution.threads);
  std::vector<char> cut_short(problem.tokens);
  ForEachTask(problem.Costs(), execution, [&](int64_t token, int threads) {
    const KeySpan& span = problem.spans[token];
    if (span.Length() == 0) return;
    const LogitBudget budget(oracle, token, profile.contract.units, tier, threads);
    cut_short[token] = static_cast<char>(JudgeRow(
        budget, output, token, span, &logits[token * problem.columns + span.begin], judge));
  });
  CaseResult result = judge.Result();
  if (std::count(cut_short.begin(), cut_short.end(), 1) > 0) {
    result.summary = "at least " + result.summary;
  }
  return result;
}

// Only `bound` holds for every order of the products, so a failure of `tight` alone says so.
CaseResult JudgeAndQualify(const Case& source, const Profile& profile, Tier tier,
                           const Execution& execution) {
  CaseResult result = JudgeLogits(source, profile, tier, execution);
  if (tier == Tier::kTight && result.verdict == Verdict::kFail &&
      JudgeLogits(source, profile, Tier::kBound, execution).verdict != Verdict::kFail) {
    result.notes.emplace_back(
        "Every logit is within `--tier bound`. `tight` assumes that no partial sum grows far "
        "beyond those of the ascending order: if the kernel takes a dot product's blocks in "
        "another order and they cancel, judge it with `bound`.");
  }
  return result;
}

Expectations ExpectLogits(const Case& source, const Profile& profile,
                          const ExpectationSettings& settings, const Execution& execution) {
  const IndexerProblem problem = ResolveIndexer(source);
  const IndexerOracle oracle(problem, execution.threads);
  Expected logits({problem.tokens, problem.columns}, settings.tier.has_value());
  ForEachTask(problem.Costs(), execution, [&](int64_t token, int threads) {
    const KeySpan& span = problem.spans[token];
    if (span.Length() == 0) return;
    const LogitBudget budget(oracle, token, profile.contract.units,
                             settings.tier.value_or(Tier::kBound), threads);
    ParallelFor(span.Length(), threads, [&](int64_t position) {
      logits.Store(token * problem.columns + span.begin + position,
                   settings.tier ? budget.Logit(position) : budget.Narrowed(position));
    });
  });
  return {std::move(logits)};
}

Case Emulate(const Case& source, const Profile& profile, const Execution& execution) {
  const IndexerProblem problem = ResolveIndexer(source);
  Case emulated = source;
  StoreFloats(emulated, "logits", problem.out_format, {problem.tokens, problem.columns},
              ReplayIndexer(problem, profile.indexer.value_or(IndexerRecipe()), execution));
  return emulated;
}

}  // namespace

Step IndexerStep() {
  Step step;
  step.name = "indexer_logits";
  step.fields = JoinFields({IndexerInputFields(),
                            {SettingField("max_context_len", int64_t{0}, {}, Passing::kOptional)},
                            TensorFields(FieldRole::kOutput, {"logits"})});
  step.essential = {{"q"}, {"weights"}, {"k", "kv_cache"}};
  step.dtypes = {"e4m3fn"};
  step.describe = Describe;
  step.judge = JudgeAndQualify;
  step.emulate = Emulate;
  step.expect = ExpectLogits;
  step.is_usual = HasForwardSpans;
  step.families = IndexerFamilies();
  step.sizes = IndexerSizes();
  step.faults = IndexerFaults();
  return step;
}

}  // namespace lastbit
