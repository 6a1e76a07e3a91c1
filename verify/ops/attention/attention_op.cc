#include "verify/ops/attention/attention_op.h"

#include "emulator/attention/formed_queries.h"
#include "emulator/attention/replay.h"
#include "verify/engine/field_digest.h"
#include "verify/ops/attention/accuracy.h"
#include "verify/ops/attention/contract_verdict.h"
#include "verify/ops/attention/demands.h"
#include "verify/ops/attention/digests.h"
#include "verify/ops/attention/exact_verdict.h"
#include "verify/ops/attention/excluded_inputs.h"
#include "verify/ops/attention/expectations.h"
#include "verify/ops/attention/faults/attention_faults.h"
#include "verify/ops/attention/fields.h"
#include "verify/ops/attention/known_defects.h"
#include "verify/ops/attention/live/calling_convention.h"
#include "verify/ops/attention/suite/suite.h"
#include "verify/ops/attention/symptoms/attention_failures.h"
#include "verify/ops/attention/traits/attention_traits.h"
#include "verify/ops/attention/traits/error_study.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

std::string DescribeRows(const RowSource& source) {
  std::vector<std::string> parts;
  for (const RowPart& part : source.parts) {
    std::string text = Text("{} {}", part.width, part.format.name);
    if (part.scale) text += Text(" times {}", *part.scale);
    if (part.HasScalesFor(ScaleReach::kHead)) {
      text += " with a scale for each head";
    } else if (part.HasScalesFor(ScaleReach::kRow)) {
      text += " with a scale for each token and head";
    } else if (part.group_scales) {
      text += Text(" with one {} scale for each {}", part.group_scales->format.name,
                   part.group_scales->group);
    }
    parts.push_back(text);
  }
  return Join(parts, " + ");
}

std::string DescribeHeads(const AttentionProblem& problem) {
  const bool grouped = problem.form != CacheForm::kExpanded && problem.kv_heads > 1;
  return Text("{} of {}{}", Count(problem.tokens, "token"), Count(problem.heads, "head"),
              grouped ? Text(" on {} KV heads", problem.kv_heads) : "");
}

std::string DescribeRules(const AttentionProblem& problem) {
  std::string text;
  for (const auto& [name, value] : RulesInUse(problem)) {
    text += value.empty() ? Text(", {}", name) : Text(", {} {}", name, value);
  }
  return text;
}

std::string DescribeRequests(const AttentionProblem& problem) {
  int64_t shortest = problem.requests.empty() ? 0 : problem.requests.front().length;
  int64_t longest = 0;
  for (const Request& request : problem.requests) {
    shortest = std::min(shortest, request.length);
    longest = std::max(longest, request.length);
  }
  const std::string range =
      shortest == longest ? Text("{}", longest) : Text("{} to {}", shortest, longest);
  return Text("{}, with {} {}{}{}", problem.requests.size(), range,
              problem.sparse                  ? "top-k entries"
              : longest == 1 && shortest == 1 ? "key"
                                              : "keys",
              problem.visibility.causal ? ", causal" : "", DescribeRules(problem));
}

class Attention : public Op {
 public:
  explicit Attention(CacheForm form) : form_(form) {}

  const FieldTable& Fields() const override { return AttentionFields(form_); }
  const CallingConvention* LiveConvention() const override { return &AttentionConvention(form_); }

  std::vector<Detail> Describe(const Case& source, const Profile& profile) const override {
    const AttentionProblem problem = ResolveAttention(source, profile.contract.conventions);
    size_t splits = 0;
    for (const Request& request : problem.requests) splits += request.split_starts.size();
    std::string outputs = "none";
    if (source.Find("out") != nullptr) {
      const bool has_lse = !ResolveOutputs(source, problem).lse.empty();
      const std::optional<Fp8Output>& fp8 = problem.fp8_out;
      outputs = Text("{} {}, {}", problem.value_width,
                     fp8 ? Text("{} times {}", fp8->format.name, fp8->scale)
                         : std::string(problem.out_format.name),
                     has_lse ? Text("LSE in base {}", Name(problem.lse_base)) : "no LSE");
    }
    return {
        {"rows", DescribeHeads(problem)},
        {"requests", DescribeRequests(problem)},
        {"query", DescribeRows(problem.queries)},
        {"key", DescribeRows(problem.keys)},
        {"sinks", problem.sinks.empty() ? "none" : Text("{} in the LSE", Name(problem.lse_sink))},
        {"splits", splits == 0 ? "not recorded" : Text("{} recorded", splits)},
        {"outputs", outputs}};
  }

  std::vector<Detail> DemandsOf(const Case& source, const Profile& profile) const override {
    return AttentionDemands(ResolveAttention(source, profile.contract.conventions));
  }
  int VersionOf(const Case& source) const override {
    const Tensor* cache =
        source.Find(source.Find("kv_cache") != nullptr ? "kv_cache" : "ckv_cache");
    const bool kv_heads = cache != nullptr && cache->Rank() == 4 && cache->shape[2] > 1 &&
                          source.String("kv_layout") != "nz";
    const bool v4 = source.String("kv_format") == Name(CachePacking::kDsV4);
    return form_ == CacheForm::kPaged || kv_heads || v4 ? 2 : 1;
  }

  std::vector<Detail> UsualDemands() const override { return UsualAttentionDemands(form_); }

  CaseResult Verify(const Case& source, const Profile& profile, Tier tier,
                    const Execution& execution) const override {
    const AttentionProblem problem = ResolveAttention(source, profile.contract.conventions);
    const StoredOutputs outputs = ResolveOutputs(source, problem);
    CaseResult result;
    if (problem.Rows() == 0) {
      result.verdict = Verdict::kSkipped;
      result.summary = "the case has no query tokens";
    } else if (tier == Tier::kExact) {
      result = ExactVerdict(problem, outputs, RequireRecipe(profile, problem), execution);
      if (result.differing > 0) SkipIfExcluded(ExcludedInputs(problem, profile.contract), result);
    } else {
      result = ContractVerdict(problem, outputs, profile.contract, tier, execution);
    }
    if (tier != Tier::kExact) result.budget_edition = 2;
    result.row_width = problem.heads;
    result.notes.insert(result.notes.end(), problem.notes.begin(), problem.notes.end());
    return result;
  }

  Case Emulate(const Case& source, const Profile& profile, const Execution& execution,
               std::vector<std::string>& notes) const override {
    if (!profile.recipe) {  // The recipe that faults are planted in keeps any contract.
      Emulation emulation = Faults()->Emulate(source, {}, profile, {}, execution);
      notes.insert(notes.end(), emulation.notes.begin(), emulation.notes.end());
      return std::move(emulation.completed);
    }
    const AttentionProblem problem = ResolveAttention(source, profile.contract.conventions);
    const Recipe recipe = RequireRecipe(profile, problem);
    if (auto note = IgnoredSplitCount(problem, recipe)) notes.push_back(std::move(*note));
    if (auto note = KnownDefectsOf(recipe)) notes.push_back(std::move(*note));
    return WithOutputs(source, problem, Replay(problem, recipe, execution));
  }

  Expectations Expect(const Case& source, const Profile& profile,
                      const ExpectationSettings& settings,
                      const Execution& execution) const override {
    // Allowances lie round the reference of the queries that the kernel multiplies.
    const AttentionProblem problem =
        WithFormedQueries(ResolveAttention(source, profile.contract.conventions),
                          settings.tier ? profile.contract.query : QueryForm());
    const auto judge = [&](Tier tier) { return Verify(source, profile, tier, execution); };
    return ExpectAttention(source, problem, profile.contract,
                           FormToExpect(source, problem, profile.contract, settings, judge),
                           settings.tier, execution);
  }

  void AddToDigests(const Case& call, const Profile& profile, Digest& inputs,
                    Digest& outputs) const override {
    const AttentionProblem problem = ResolveAttention(call, profile.contract.conventions);
    DigestInputs(problem, inputs);
    DigestLaterFields(Fields(), call, inputs);
    DigestOutputs(problem, ResolveOutputs(call, problem), outputs);
  }

  std::optional<Accuracy> AccuracyOf(const Case& call, const CaseResult& result,
                                     const Profile& profile, Effort effort,
                                     int threads) const override {
    const AttentionProblem problem = ResolveAttention(call, profile.contract.conventions);
    const Dequantization form =
        result.dequantization.empty()
            ? DequantizationsToTry(profile.contract, problem).front()
            : Parse<Dequantization>("dequantization", result.dequantization);
    return MeasureAccuracy(problem, ResolveOutputs(call, problem), profile.contract, form, effort,
                           threads);
  }

  PagesRead PagesReadBy(const Case& source, const Profile& profile) const override {
    return PagesReadIn(ResolveAttention(source, profile.contract.conventions));
  }

  std::vector<Trial> Suite(const Abilities& abilities, const Profile& profile, SuiteSize size,
                           uint64_t seed) const override {
    return AttentionSuite(abilities, profile.contract, size, seed);
  }

  const FailureModel& Failures() const override { return AttentionFailureModel(); }
  const FaultModel* Faults() const override { return &AttentionFaultModel(); }
  const TraitModel* Traits() const override { return &AttentionTraitModel(); }

  std::optional<ErrorStudy> Study(const Case& call, const CaseResult& result,
                                  const Profile& profile) const override {
    if (result.dequantization.empty()) return StudyErrors(call, profile.contract, std::nullopt);
    return StudyErrors(call, profile.contract,
                       Parse<Dequantization>("dequantization", result.dequantization));
  }

 private:
  CacheForm form_;
};

}  // namespace

const Op& AttentionOp(CacheForm form) {
  static const std::array kOps = {Attention(CacheForm::kLatent), Attention(CacheForm::kExpanded),
                                  Attention(CacheForm::kPaged)};
  return kOps.at(static_cast<size_t>(form));
}

PagesRead PagesReadIn(const AttentionProblem& problem) {
  PagesRead read = {problem.pages, problem.page_size};
  read.extra_page_count = problem.extra_pages;
  read.extra_page_size = problem.extra_page_size;
  for (const Request& request : problem.requests) {
    for (const int64_t slot : request.page_starts) {
      if (slot >= problem.Slots()) {
        read.extra_pages.push_back((slot - problem.Slots()) / problem.extra_page_size);
      } else if (slot != kNoKey) {
        read.pages.push_back(slot / read.page_size);
      }
    }
  }
  for (std::vector<int64_t>* pages : {&read.pages, &read.extra_pages}) {
    std::ranges::sort(*pages);
    pages->erase(std::unique(pages->begin(), pages->end()), pages->end());
  }
  return read;
}

}  // namespace lastbit
