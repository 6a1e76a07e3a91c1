// What an op supplies so that a run can say what is wrong with a kernel, and when. Nothing here
// changes a verdict.
#pragma once

#include "emulator/case/case.h"
#include "verify/engine/call_facts.h"
#include "verify/engine/result.h"
#include "verify/engine/symptom.h"

namespace lastbit {

struct Profile;

// A change that makes a failure easier to study, if the call still fails after it.
struct Simplification {
  Adjustments adjustments;
  bool is_kept = true;  // Else the changed call is only measured.
};

// In each method, `result` is the call's verdict.
class FailureModel {
 public:
  virtual ~FailureModel() = default;

  // Every symptom that fits a call which ran and failed.
  virtual std::vector<Symptom> Measure(const Case& failed, const CaseResult& result,
                                       const Profile& profile) const = 0;

  // Of any call, with its outputs or without. It is quick.
  virtual CallFacts FactsOf(const Case& call, const CaseResult& result,
                            const Profile& profile) const = 0;

  // For a trial's `adjust`. They are tried in order, each on top of those that were kept.
  virtual std::vector<Simplification> Simplifications(const Case& failed, const CaseResult& result,
                                                      const Profile& profile) const = 0;
};

}  // namespace lastbit
