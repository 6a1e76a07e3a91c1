// The calls of one kernel, from which its failures are put together as findings: one for each bug,
// however many cases show it.
#pragma once

#include <deque>

#include "verify/engine/run_finding.h"
#include "verify/profile/profile.h"
#include "verify/run/condition.h"
#include "verify/run/diagnosis.h"

namespace lastbit {

// Whether a failed call fails again when the kernel starts afresh.
enum class Recurrence { kNotTried, kAlone, kAfterOtherCalls, kNever };

// A file that shows a failure.
struct SavedFailure {
  std::string sizes;  // In words.
  std::string path;
  std::string rerun;
  int64_t bytes = 0;
};

struct LoggedCall {
  std::string name;
  std::string op;
  size_t trial = 0;

  bool is_first = true;  // Of its trial.
  bool failed = false;
  LseBase lse_base = LseBase::kE;  // Of the profile that it was judged by.
  bool ran = true;                 // To its end.
  int64_t bytes = 0;
  ObservedCall observed;
  Diagnosis diagnosis = {};
  Recurrence recurrence = Recurrence::kNotTried;
  std::optional<SavedFailure> saved = {};
};

// Failures that seem to have one cause.
struct FailureGroup {
  std::vector<LoggedCall*> calls;
  Trusts trusts = {};
};

class FailureLog {
 public:
  // For a call that passed or failed. The reference stays valid.
  LoggedCall& Add(const Case& call, const CaseResult& result, const Profile& profile);

  // The largest first.
  std::vector<FailureGroup> Groups();

  Condition ConditionOf(const FailureGroup& group, Proposing proposing) const;
  const Properties& KnownProperties() const { return properties_; }

  RunFinding FindingOf(const FailureGroup& group) const;

 private:
  FailureGroup TakeGroup(std::vector<LoggedCall*>& failures) const;
  std::string EitherText(const FailureGroup& group) const;
  std::string WhenText(const FailureGroup& group, const Condition& condition) const;
  void AddCounts(const FailureGroup& group, const Condition& condition, RunFinding& finding) const;

  Properties properties_;
  std::deque<LoggedCall> calls_;
};

// Whether a call with these symptoms is explained by a mistake that none of the group's shows.
bool ShowsAnotherBug(const FailureGroup& group, const std::vector<Symptom>& symptoms);

// That of most of the group's calls for which it was tried.
Recurrence RecurrenceOf(const FailureGroup& group);

// The first sizes that the call's op gives, in words.
std::string SizesText(const Case& call, const Profile& profile);

}  // namespace lastbit
