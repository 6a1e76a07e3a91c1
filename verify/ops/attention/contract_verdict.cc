#include "verify/ops/attention/contract_verdict.h"

#include <set>

#include "emulator/attention/formed_queries.h"
#include "verify/ops/attention/budget_verdict.h"
#include "verify/ops/attention/excluded_inputs.h"
#include "verify/ops/attention/judge.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

struct FormVariant {
  QueryForm form;
  ScaleProduct product;
};

// A contract leaves open how a factor is computed in fp32. That moves it by an ulp at most, but
// can send a query that lies near a tie the other way.
std::vector<FormVariant> VariantsOfForm(const QueryForm& form) {
  std::vector<ScaleProduct> products = {ScaleProduct::kFp32};
  if (form.prescale == QueryPrescale::kBase2) products = AllOf<ScaleProduct>();
  std::vector<QueryScaleRule> rules = {form.scale_rule};
  if (form.scale != QueryScale::kNone && form.scale_rule == QueryScaleRule::kDivide) {
    rules.insert(rules.end(), {QueryScaleRule::kReciprocal, QueryScaleRule::kMultiply,
                               QueryScaleRule::kInverseLargest, QueryScaleRule::kInverseLimit});
  }
  std::vector<FormVariant> variants;
  for (const ScaleProduct product : products) {
    for (const QueryScaleRule rule : rules) {
      variants.push_back({form, product});
      variants.back().form.scale_rule = rule;
    }
  }
  return variants;
}

bool SameQueryElements(const AttentionProblem& one, const AttentionProblem& other) {
  std::vector<float> mine(one.qk_width);
  std::vector<float> theirs(one.qk_width);
  for (int64_t row = 0; row < one.Rows(); ++row) {
    one.queries.ReadElements(row, mine);
    other.queries.ReadElements(row, theirs);
    if (mine != theirs) return false;
  }
  return true;
}

// Keeps the first result that is no failure, or else the nearest to one.
class FormSearch {
 public:
  FormSearch(const StoredOutputs& outputs, Tier tier, const Execution& execution)
      : outputs_(outputs), tier_(tier), execution_(execution) {}

  bool Done() const { return best_ && best_->verdict != Verdict::kFail; }
  CaseResult Take() { return std::move(best_.value()); }

  void Try(const AttentionProblem& problem, const Contract& contract) {
    if (Done()) return;
    CaseResult result = BudgetVerdict(problem, outputs_, contract, tier_, execution_);
    if (!best_ || result.verdict != Verdict::kFail || result.worst_ratio < best_->worst_ratio) {
      best_ = std::move(result);
    }
  }

  // fp8 queries meet an fp8 cache on an fp8 unit, or are widened again. Either way the weights keep
  // the type that the contract gives them beside the stored queries.
  void TryFormed(const AttentionProblem& formed, const Contract& contract, bool is_fp8) {
    Try(formed, contract);
    if (!is_fp8 || !HasFp8Cache(formed) || Done()) return;
    Contract kept = contract;
    if (contract.weights == PromisedWeights::kQuery) {
      kept.weights = Parse<PromisedWeights>("weights", formed.query_format.name);
    }
    AttentionProblem narrow = formed;
    narrow.query_format = formed.queries.parts.front().format;
    Try(narrow, kept);
  }

 private:
  const StoredOutputs& outputs_;
  Tier tier_;
  const Execution& execution_;
  std::optional<CaseResult> best_;
};

CaseResult VerdictOverQueryForms(const AttentionProblem& problem, const StoredOutputs& outputs,
                                 const Contract& contract, Tier tier, const Execution& execution) {
  FormSearch search(outputs, tier, execution);
  const QueryForm form = Settled(contract.query, problem);
  if (form != QueryForm()) {
    const bool is_fp8 = form.type != QueryType::kSame && form.type != QueryType::kMxfp4;
    std::optional<AttentionProblem> last;
    for (const auto& [variant, product] : VariantsOfForm(form)) {
      if (search.Done()) break;
      AttentionProblem formed = WithFormedQueries(problem, variant, product);
      if (last && SameQueryElements(*last, formed)) continue;
      search.TryFormed(formed, contract, is_fp8);
      last = std::move(formed);
    }
  }
  search.Try(problem, contract);  // A kernel need not take its shortcut in every call.
  return search.Take();
}

// The contract's other origins that give other scores.
std::vector<AlibiOrigin> OtherAlibiOrigins(const AttentionProblem& problem,
                                           const Contract& contract) {
  std::vector<AlibiOrigin> others;
  if (problem.score.slopes.empty()) return others;
  const auto zeros_of = [&](AlibiOrigin origin) {
    std::vector<int64_t> zeros;
    for (const Request& request : problem.requests) {
      for (int64_t i = 0; i < request.tokens; ++i) {
        zeros.push_back(AlibiZero(origin, problem.visibility, request, request.first_token + i));
      }
    }
    return zeros;
  };
  std::set<std::vector<int64_t>> tried = {zeros_of(problem.score.alibi_origin)};
  for (const AlibiOrigin origin : contract.conventions.alibi_origins) {
    if (tried.insert(zeros_of(origin)).second) others.push_back(origin);
  }
  return others;
}

}  // namespace

CaseResult ContractVerdict(const AttentionProblem& problem, const StoredOutputs& outputs,
                           const Contract& contract, Tier tier, const Execution& execution) {
  CaseResult result = VerdictOverQueryForms(problem, outputs, contract, tier, execution);
  for (const AlibiOrigin origin : OtherAlibiOrigins(problem, contract)) {
    if (result.verdict != Verdict::kFail) break;
    AttentionProblem moved = problem;
    moved.score.alibi_origin = origin;
    CaseResult other = VerdictOverQueryForms(moved, outputs, contract, tier, execution);
    if (other.verdict == Verdict::kFail) continue;
    if (!problem.sinks.empty()) {  // A sink's share depends on the origin, so there is no choice.
      result.notes.push_back(
          Text("ALiBi's origin changes a sink's share. The case fits a contract with alibi_origin "
               "= [\"{}\"].",
               Name(origin)));
      break;
    }
    result = std::move(other);
    result.notes.push_back(Text("The fitting ALiBi origin is '{}'; with '{}' the case fails.",
                                Name(origin), Name(problem.score.alibi_origin)));
  }
  if (result.verdict != Verdict::kFail) return result;
  RequireOnHost(problem, outputs);
  SkipIfExcluded(ExcludedInputs(problem, contract), result);
  return result;
}

}  // namespace lastbit
