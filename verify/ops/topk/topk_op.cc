// The op `indexer_topk`. A list is judged as a set, since kernels place their results by atomics.
#include <numeric>

#include "emulator/attention/problem.h"
#include "emulator/case/arrays.h"
#include "emulator/topk/topk.h"
#include "verify/engine/element_judge.h"
#include "verify/ops/indexer/budget.h"
#include "verify/ops/indexer/trials.h"
#include "verify/ops/registry.h"
#include "verify/ops/topk/topk_symptoms.h"
#include "verify/ops/topk/trials.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

// Marks the chosen positions of the span. Returns what is wrong with the list, if anything.
std::string ReadChoice(std::span<const int64_t> list, int64_t first_index,
                       std::vector<bool>& chosen) {
  const int64_t end = first_index + std::ssize(chosen);
  for (size_t entry = 0; entry < list.size(); ++entry) {
    const int64_t index = list[entry];
    if (index == kNoKey) continue;
    if (index < first_index || index >= end) {
      return Text("entry {} is {}, outside the span [{}, {})", entry, index, first_index, end);
    }
    if (chosen[index - first_index]) return Text("entry {} repeats the index {}", entry, index);
    chosen[index - first_index] = true;
  }
  return "";
}

// Looks for a key left out that beats a chosen one whatever their errors. With a budget, `logits`
// start narrowed, and get their true allowances only if they might be such a pair.
std::string CheckOrder(std::vector<Ball>& logits, const std::vector<bool>& chosen,
                       int64_t first_index, const LogitBudget* budget) {
  std::vector<bool> final(logits.size(), budget == nullptr);
  while (true) {
    int64_t in = -1;
    int64_t out = -1;
    for (int64_t i = 0; i < std::ssize(logits); ++i) {
      if (chosen[i] && (in < 0 || logits[i].High() < logits[in].High())) in = i;
      if (!chosen[i] && (out < 0 || logits[i].Low() > logits[out].Low())) out = i;
    }
    if (in < 0 || out < 0 || logits[out].Low() <= logits[in].High()) return "";
    if (budget == nullptr || (final[in] && final[out])) {
      return Text("index {} (logit {:.9g}) is left out, but {} (logit {:.9g}) is chosen",
                  first_index + out, logits[out].value, first_index + in, logits[in].value);
    }
    for (const int64_t i : {in, out}) {
      if (!final[i]) logits[i] = budget->Logit(i);
      final[i] = true;
    }
  }
}

std::string CheckList(const TopkProblem& problem, int64_t token, std::span<const int64_t> list,
                      const LogitBudget* budget) {
  const KeySpan& span = problem.spans[token];
  const int64_t first_index = span.begin - problem.Origin(token);
  std::vector<bool> chosen(span.Length());
  if (std::string wrong = ReadChoice(list, first_index, chosen); !wrong.empty()) return wrong;
  std::vector<Ball> logits;
  int64_t candidates = 0;  // A key that is masked by -inf need not be listed.
  for (int64_t i = 0; i < span.Length(); ++i) {
    logits.push_back(budget != nullptr
                         ? budget->Narrowed(i)
                         : Ball{problem.logits[token * problem.columns + span.begin + i]});
    candidates += logits.back().value > -INFINITY ? 1 : 0;
  }
  const int64_t count = std::count(chosen.begin(), chosen.end(), true);
  if (count < std::min(problem.k, candidates)) {
    return Text("the list holds {}, but should hold {}", Count(count, "key"),
                std::min(problem.k, candidates));
  }
  return CheckOrder(logits, chosen, first_index, budget);
}

// What a row's budget can tell about a choice of keys.
enum class Sight : char { kNoChoice, kSharp, kBlind };

// A row is blind if even its k worst keys would pass.
Sight SightOf(const LogitBudget& budget, int64_t length, int64_t k) {
  if (length <= k) return Sight::kNoChoice;
  std::vector<Ball> logits(length);
  for (int64_t i = 0; i < length; ++i) logits[i] = budget.Narrowed(i);
  const auto [least, most] = std::ranges::minmax(logits, {}, &Ball::value);
  if (least.value == most.value) return Sight::kNoChoice;
  std::vector<int64_t> order(length);
  std::iota(order.begin(), order.end(), 0);
  std::nth_element(order.begin(), order.begin() + k, order.end(),
                   [&](int64_t a, int64_t b) { return logits[a].value < logits[b].value; });
  std::vector<bool> worst(length);
  for (int64_t i = 0; i < k; ++i) worst[order[i]] = true;
  return CheckOrder(logits, worst, 0, &budget).empty() ? Sight::kBlind : Sight::kSharp;
}

void ReportBlindRows(std::span<const Sight> sights, CaseResult& result) {
  const int64_t blind = std::ranges::count(sights, Sight::kBlind);
  const int64_t live = blind + std::ranges::count(sights, Sight::kSharp);
  if (blind == 0 || result.verdict != Verdict::kPass) return;
  result.blind_share = static_cast<double>(blind) / static_cast<double>(live);
  if (blind < live) {
    result.notes.push_back(Text("The worst keys would also pass in {} of {} rows.", blind, live));
    return;
  }
  result.verdict = Verdict::kInconclusive;
  result.summary = "the budget is so wide that the worst keys would pass in 100% of the rows";
}

CaseResult JudgeTopk(const Case& source, const Profile& profile, Tier tier,
                     const Execution& execution) {
  TopkProblem problem = ResolveTopk(source);
  const std::vector<int64_t> indices = ReadIntegers(source.Require("topk_indices"), "topk_indices");
  if (problem.fused && tier == Tier::kExact) {
    problem.logits = ReplayIndexer(*problem.fused, RequireIndexerRecipe(profile), execution);
    problem.fused.reset();
  }
  std::optional<IndexerOracle> oracle;
  if (problem.fused) oracle.emplace(*problem.fused, execution.threads);
  ElementJudge judge(problem.tokens);
  std::vector<Sight> sights(problem.tokens, Sight::kNoChoice);
  std::vector<int64_t> costs;
  for (const KeySpan& span : problem.spans) costs.push_back(span.Length() + problem.k);
  ForEachTask(costs, execution, [&](int64_t token, int threads) {
    std::optional<LogitBudget> budget;
    if (oracle) budget.emplace(*oracle, token, profile.contract.units, tier, threads);
    std::string wrong =
        CheckList(problem, token, std::span(indices).subspan(token * problem.k, problem.k),
                  budget ? &*budget : nullptr);
    if (!wrong.empty()) return judge.Reject(token, [&] { return wrong; });
    judge.Accept(token, 1);
    if (budget) sights[token] = SightOf(*budget, problem.spans[token].Length(), problem.k);
  });
  CaseResult result = judge.Result("lists");
  ReportBlindRows(sights, result);
  for (const KeySpan& span : problem.spans) result.token_lengths.push_back(span.Length());
  return result;
}

Case Emulate(const Case& source, const Profile& profile, const Execution& execution) {
  TopkProblem problem = ResolveTopk(source);
  if (problem.fused) {
    problem.logits =
        ReplayIndexer(*problem.fused, profile.indexer.value_or(IndexerRecipe()), execution);
  }
  Case emulated = source;
  StoreIntegers(emulated, "topk_indices", {problem.tokens, problem.k}, SelectTopk(problem));
  return emulated;
}

Case Sorted(Case source) {
  const Tensor lists = Shaped(source, "topk_indices", {kAny, kAny}, "tokens, top_k");
  std::vector<int64_t> indices = ReadIntegers(lists, "topk_indices");
  for (auto row = indices.begin(); row != indices.end(); row += lists.shape[1]) {
    std::sort(row, row + lists.shape[1], std::less<uint64_t>());  // So that -1 comes last.
  }
  source.tensors["topk_indices"] = TensorOfIntegers(lists.shape, indices);
  return source;
}

}  // namespace

Step TopkStep() {
  Step step;
  step.name = "indexer_topk";
  step.fields =
      JoinFields({IndexerInputFields(),
                  TensorFields(FieldRole::kOperand, {"logits"}),
                  {SettingField("top_k", int64_t{0}, {}, Passing::kOptional),
                   SettingField("topk_origin", "span"),
                   {"max_context_len", FieldRole::kRecord, FieldKind::kInteger, Passing::kNever}},
                  TensorFields(FieldRole::kOutput, {"topk_indices"})});
  SetAxes(step.fields, {"logits"}, {{FieldAxis::kTokens, FieldAxis::kWidth}});
  step.essential = {{"logits", "q"}, {"cu_seqlen_ke", "seq_lens"}, {"top_k", "topk_indices"}};
  step.dtypes = {"e4m3fn"};
  step.describe = [](const Case& source, const Profile&) -> std::vector<Detail> {
    const TopkProblem problem = ResolveTopk(source);
    return {{"lists", Text("{} of {}", problem.tokens, Count(problem.k, "key"))},
            {"indices", Text("count from the start of the {}", Name(problem.origin))},
            {"logits", problem.fused ? "computed by the kernel" : "given"}};
  };
  step.judge = JudgeTopk;
  step.emulate = Emulate;
  step.canonical = Sorted;
  step.measure = TopkSymptoms;
  step.is_usual = HasForwardSpans;
  step.families = TopkFamilies();
  step.sizes = TopkSizes();
  step.faults = TopkFaults();
  return step;
}

}  // namespace lastbit
