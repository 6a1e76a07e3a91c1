// Studying the failures of any step, from its table of fields and its emulation.
#pragma once

#include "verify/engine/failure_model.h"
#include "verify/engine/step.h"

namespace lastbit {

class StepFailures final : public FailureModel {
 public:
  explicit StepFailures(const Step& step) : step_(step) {}

  std::vector<Symptom> Measure(const Case& failed, const CaseResult& result,
                               const Profile& profile) const override;
  CallFacts FactsOf(const Case& call, const CaseResult& result,
                    const Profile& profile) const override;
  std::vector<Simplification> Simplifications(const Case& failed, const CaseResult& result,
                                              const Profile& profile) const override;

  // For a trial's `adjust`.
  std::optional<Case> Adjusted(Case call, const Adjustments& adjustments) const;

  // They refer to `failed`.
  std::vector<Shrinker> Shrinkers(const Case& failed, const CaseResult& result) const;

 private:
  const Step& step_;
};

}  // namespace lastbit
