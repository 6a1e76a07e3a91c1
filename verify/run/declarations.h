// The conventions and shortcuts that one kernel was found to have, and its profile did not declare.
#pragma once

#include <map>

#include "verify/engine/kernel_traits.h"
#include "verify/engine/run_finding.h"
#include "verify/profile/profile.h"

namespace lastbit {

// One for each key; that of the latest trait counts.
std::vector<Clause> ClausesOfTraits(std::span<const KernelTrait> traits);

Profile WithTraits(Profile profile, std::span<const KernelTrait> traits);

// `lse_base = "2", reads_page_tail = true`
std::string KeysText(std::span<const KernelTrait> traits);

// A profile that extends `base` by these clauses, each with its reason as a comment. If it is known
// where it will be saved, it names a base file relative to that.
std::string ExtendingProfile(const Profile& base, std::span<const MeasuredClause> clauses = {},
                             std::string_view description = "", const std::string& saved_as = "");

class Declarations {
 public:
  // In the order in which they were found.
  const std::vector<KernelTrait>& Traits() const { return traits_; }

  // `case_name` may be empty. Returns whether any trait is new.
  bool Add(std::span<const KernelTrait> traits, const std::string& case_name);

  // For a convention that `case_name` shows the kernel not to follow after all. Its failures are
  // faults from then on.
  void Retract(const std::string& name, const std::string& case_name);
  bool IsRetracted(const std::string& name) const { return retracted_.contains(name); }

  // One for each name among the traits.
  std::vector<RunFinding> Findings(const Profile& base) const;

 private:
  std::vector<KernelTrait> traits_;
  std::vector<std::pair<std::string, std::string>> sightings_;  // A trait's name, and a case's.
  std::map<std::string, RunFinding> retracted_;

  std::vector<std::string> CasesOf(const std::string& name) const;
};

}  // namespace lastbit
