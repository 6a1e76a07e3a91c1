#include "verify/run/failure_log.h"

#include "verify/engine/failure_model.h"
#include "verify/ops/registry.h"
#include "verify/run/symptom_vote.h"

namespace lastbit {
namespace {

constexpr size_t kMostGroupsOfOp = 3;
// Another cause is a second bug if it explains this many calls, and a quarter as many as the first.
constexpr size_t kFewestOfSecondBug = 3;

using LoggedCalls = std::vector<LoggedCall*>;

std::optional<SymptomVote> VoteOf(const LoggedCalls& calls) {
  std::vector<const std::vector<Symptom>*> symptoms;
  for (const LoggedCall* call : calls) symptoms.push_back(&call->diagnosis.symptoms);
  return Vote(symptoms);
}

bool HasFamilyOf(const LoggedCall& call, const Symptom& symptom) {
  return std::ranges::count(call.diagnosis.symptoms, symptom.Family(), &Symptom::Family) > 0;
}

// Moves those for which `test` holds out of `calls`.
template <typename Test>
LoggedCalls TakeIf(LoggedCalls& calls, const Test& test) {
  LoggedCalls taken;
  std::ranges::copy_if(calls, std::back_inserter(taken), test);
  std::erase_if(calls, test);
  return taken;
}

// The fault whose replay fits most of the calls for which the catalogue was searched.
// Only a few are, so those with a cause that the rest of the group lacks speak for no fault.
std::string FaultOf(const FailureGroup& group, const std::optional<SymptomVote>& vote) {
  const bool lacks_cause = vote && vote->symptom.insight == Insight::kKind;
  size_t searched = 0;
  std::map<std::string, std::pair<size_t, size_t>> fits;  // In all, and in first place.
  for (const LoggedCall* call : group.calls) {
    const std::vector<std::string>& faults = call->diagnosis.fitting_faults;
    searched += call->diagnosis.searched ? 1 : 0;
    if (lacks_cause &&
        std::ranges::count(call->diagnosis.symptoms, Insight::kCause, &Symptom::insight) > 0) {
      continue;
    }
    for (const std::string& fault : faults) {
      ++fits[fault].first;
      fits[fault].second += fault == faults.front() ? 1 : 0;
    }
  }
  const auto best =
      std::ranges::max_element(fits, {}, [](const auto& entry) { return entry.second; });
  return best != fits.end() && 2 * best->second.first > searched ? best->first : "";
}

bool IsConfirmed(const Criterion& criterion, const FailureGroup& group) {
  const auto trust = group.trusts.find(criterion.Identity());
  return trust != group.trusts.end() && trust->second == Trust::kConfirmed;
}

// After a confirmed criterion, an unconfirmed one mostly marks where the error is large enough to
// see. That it spares the first head or request says more.
Condition WithoutWeakCriteria(const Condition& condition, const FailureGroup& group) {
  Condition kept;
  bool has_confirmed = false;
  for (const Criterion& criterion : condition) {
    const bool spares_first =
        criterion.relation == Criterion::Relation::kAtLeast && criterion.value == 1;
    if (!has_confirmed || spares_first || IsConfirmed(criterion, group)) kept.push_back(criterion);
    has_confirmed = has_confirmed || IsConfirmed(criterion, group);
  }
  return kept;
}

std::string WhatText(const FailureGroup& group, const std::optional<SymptomVote>& vote) {
  std::string what = vote ? vote->symptom.text : "The results are wrong";
  const Recurrence recurrence = RecurrenceOf(group);
  if (recurrence <= Recurrence::kAlone) return what;
  if (!what.starts_with("NaN") && !what.starts_with("ALiBi"))
    what.front() = static_cast<char>(std::tolower(static_cast<unsigned char>(what.front())));
  return (recurrence == Recurrence::kNever
              ? "The failure does not come again in a fresh process, as with a race or "
                "uninitialised memory: "
              : "The kernel keeps state from one call to the next, so a call that is right alone "
                "is wrong after another: ") +
         what;
}

}  // namespace

LoggedCall& FailureLog::Add(const Case& call, const CaseResult& result, const Profile& profile) {
  const bool failed = result.verdict == Verdict::kFail;
  CallFacts facts = OpNamed(call.OpName()).Failures().FactsOf(call, result, profile);
  return calls_.emplace_back(LoggedCall{.name = result.name,
                                        .op = call.OpName(),
                                        .failed = failed,
                                        .lse_base = profile.contract.conventions.lse_base,
                                        .bytes = BytesOf(call),
                                        .observed = properties_.Observe(std::move(facts), failed)});
}

Condition FailureLog::ConditionOf(const FailureGroup& group, Proposing proposing) const {
  ConditionEvidence evidence;
  for (const LoggedCall* call : group.calls) {
    if (call->observed.failed.any()) evidence.failing.push_back(&call->observed);
  }
  for (const LoggedCall& call : calls_) {
    // A pass under another base of the LSE says nothing of these failures.
    const bool is_comparable = call.failed || call.lse_base == group.calls.back()->lse_base;
    if (call.op == group.calls.front()->op && is_comparable) evidence.all.push_back(&call.observed);
  }
  return LearnCondition(properties_, evidence, group.trusts, proposing);
}

// One bug shows in many ways: as NaN where unused memory holds NaN, and as a wrong number where it
// does not. So failures stay together unless there is evidence of a second.
FailureGroup FailureLog::TakeGroup(LoggedCalls& failures) const {
  const size_t finished = std::ranges::count_if(failures, &LoggedCall::ran);
  const bool ran = 2 * finished >= failures.size();
  LoggedCalls calls = TakeIf(failures, [&](const LoggedCall* call) { return call->ran == ran; });
  const std::optional<SymptomVote> vote = VoteOf(calls);
  if (!vote) return {calls};
  const auto is_alike = [&](const LoggedCall* call) { return HasFamilyOf(*call, vote->symptom); };

  // Those that lack an option which the mistake needs.
  FailureGroup alike;
  std::ranges::copy_if(calls, std::back_inserter(alike.calls), is_alike);
  const Condition options = ConditionOf(alike, Proposing::kOptions);
  std::ranges::copy(
      TakeIf(calls, [&](const LoggedCall* call) { return !Meets(call->observed, options); }),
      std::back_inserter(failures));

  // Those that another mistake explains.
  LoggedCalls others = calls;
  std::erase_if(others, is_alike);
  const std::optional<SymptomVote> rival = VoteOf(others);
  if (rival &&
      (!ran || (rival->symptom.insight == Insight::kCause && rival->calls >= kFewestOfSecondBug &&
                4 * rival->calls >= alike.calls.size()))) {
    const auto is_rivals = [&](const LoggedCall* call) {
      return !is_alike(call) && HasFamilyOf(*call, rival->symptom);
    };
    std::ranges::copy(TakeIf(calls, is_rivals), std::back_inserter(failures));
  }
  return {calls};
}

std::vector<FailureGroup> FailureLog::Groups() {
  std::map<std::string, LoggedCalls> by_op;
  for (LoggedCall& call : calls_) {
    if (call.failed && !call.observed.is_probe) by_op[call.op].push_back(&call);
  }
  std::vector<FailureGroup> groups;
  for (auto& [op, failures] : by_op) {
    for (size_t count = 1; !failures.empty(); ++count)
      groups.push_back(count < kMostGroupsOfOp ? TakeGroup(failures)
                                               : FailureGroup{std::exchange(failures, {})});
  }
  for (FailureGroup& group : groups) std::ranges::stable_sort(group.calls, {}, &LoggedCall::trial);
  std::ranges::stable_sort(groups, std::greater(), [](const FailureGroup& group) {
    // What moves the output mostly moves the LSE sooner, and tells more.
    const std::optional<SymptomVote> vote = VoteOf(group.calls);
    return std::pair(!vote || vote->symptom.Family() != "lse", group.calls.size());
  });
  return groups;
}

void FailureLog::AddCounts(const FailureGroup& group, const Condition& condition,
                           RunFinding& finding) const {
  const int64_t meeting = std::ranges::count_if(calls_, [&](const LoggedCall& call) {
    return call.op == group.calls.front()->op && !call.observed.is_probe &&
           Meets(call.observed, condition);
  });
  if (meeting > 1) {
    finding.evidence.push_back(Text("{} of the {} cases that {} fail in this way.",
                                    finding.cases.size(), meeting,
                                    condition.empty() ? "were judged" : "meet the condition"));
  }
  Condition confirmed = condition;
  std::erase_if(confirmed,
                [&](const Criterion& criterion) { return !IsConfirmed(criterion, group); });
  if (!confirmed.empty())
    finding.evidence.push_back(
        Text("New calls confirmed that it needs this: {}.", ConditionText(properties_, confirmed)));
}

// "; it fails only when ...", or nothing.
std::string FailureLog::WhenText(const FailureGroup& group, const Condition& condition) const {
  const std::string text =
      condition.empty() ? EitherText(group) : ConditionText(properties_, condition);
  if (text.empty()) return "";
  const auto is_confirmed = [](const auto& trust) { return trust.second == Trust::kConfirmed; };
  if (condition.empty() || std::ranges::none_of(group.trusts, is_confirmed))
    return "; this is seen only when " + text;
  const bool has_other_bug = std::ranges::any_of(calls_, [&](const LoggedCall& call) {
    return call.failed && call.op == group.calls.front()->op &&
           std::ranges::count(group.calls, &call) == 0;
  });
  return Text("; it fails {}only when {}", has_other_bug ? "in this way " : "", text);
}

// For code that runs either with some option or under some other condition, as a merge does.
std::string FailureLog::EitherText(const FailureGroup& group) const {
  for (size_t property = 0; property < properties_.Size(); ++property) {
    if (properties_[property].kind != Property::Kind::kOption) continue;
    const Condition option = {{property, Criterion::Relation::kFlagSet}};
    FailureGroup others = {group.calls};
    const LoggedCalls with =
        TakeIf(others.calls, [&](const LoggedCall* call) { return Meets(call->observed, option); });
    const size_t all_with = std::ranges::count_if(
        calls_, [&](const LoggedCall& call) { return Meets(call.observed, option); });
    if (with.size() < kFewestOfSecondBug || 4 * with.size() < 3 * all_with || others.calls.empty())
      continue;
    const Condition rest = ConditionOf(others, Proposing::kSure);
    if (!rest.empty())
      return Text("{}, or when {}", ConditionText(properties_, rest), properties_[property].text);
  }
  return "";
}

RunFinding FailureLog::FindingOf(const FailureGroup& group) const {
  RunFinding finding;
  const LoggedCall* smallest = nullptr;
  size_t measured = 0;
  for (const LoggedCall* call : group.calls) {
    if (!call->observed.is_probe) finding.cases.push_back(call->name);
    if (call->saved && (smallest == nullptr || call->saved->bytes < smallest->saved->bytes))
      smallest = call;
    measured += call->diagnosis.symptoms.empty() ? 0 : 1;
  }
  const std::optional<SymptomVote> vote = VoteOf(group.calls);
  const Condition condition = RecurrenceOf(group) <= Recurrence::kAlone
                                  ? WithoutWeakCriteria(ConditionOf(group, Proposing::kSure), group)
                                  : Condition();
  finding.summary = WhatText(group, vote) + WhenText(group, condition) + '.';
  if (vote && measured > 1 && (vote->calls < measured || !vote->symptom.key.starts_with("call"))) {
    finding.evidence.push_back(
        Text("That fits {} of the {} failed calls that were measured.", vote->calls, measured));
  }
  AddCounts(group, condition, finding);
  // On extreme numbers many mistakes give the same result, so there a replay that fits says little.
  const auto is_of_number = [&](const Criterion& criterion) {
    return properties_[criterion.property].kind == Property::Kind::kNumber;
  };
  if (std::ranges::none_of(condition, is_of_number)) finding.fault = FaultOf(group, vote);
  if (smallest != nullptr) {
    finding.smallest = smallest->saved->sizes;
    finding.path = smallest->saved->path;
    finding.rerun = smallest->saved->rerun;
  }
  return finding;
}

bool ShowsAnotherBug(const FailureGroup& group, const std::vector<Symptom>& symptoms) {
  const auto is_known = [&](const Symptom& symptom) {
    return std::ranges::any_of(group.calls,
                               [&](const LoggedCall* call) { return HasFamilyOf(*call, symptom); });
  };
  const auto is_specific = [](const Symptom& symptom) {
    return (symptom.insight == Insight::kCause && symptom.Family() != "lse") ||
           symptom.key.starts_with("call ");
  };
  const std::optional<SymptomVote> vote = VoteOf(group.calls);
  return vote && vote->symptom.Explains() && std::ranges::any_of(symptoms, is_specific) &&
         std::ranges::none_of(symptoms, is_known);
}

Recurrence RecurrenceOf(const FailureGroup& group) {
  std::map<Recurrence, int> counts = {{Recurrence::kNotTried, 0}};
  for (const LoggedCall* call : group.calls)
    counts[call->recurrence] += call->recurrence == Recurrence::kNotTried ? 0 : 1;
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

std::string SizesText(const Case& call, const Profile& profile) {
  std::vector<std::string> sizes;
  for (const Detail& detail : OpNamed(call.OpName()).Describe(call, profile)) {
    if (sizes.size() < 2) sizes.push_back(Text("{}: {}", detail.label, detail.text));
  }
  return Join(sizes, "; ");
}

}  // namespace lastbit
