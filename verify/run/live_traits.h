// The undeclared conventions and shortcuts of a live kernel. The trial that first shows one fails,
// and later trials are judged as if it were declared, so that it buries no real bug.
#pragma once

#include <map>

#include "verify/run/declarations.h"
#include "verify/run/declared_kernel.h"
#include "verify/run/run_trial.h"

namespace lastbit {

struct DeclaredRun {
  TrialRun run;
  Profile profile;  // That it was judged by.
  bool wants_diagnosis = true;
  bool is_explained = false;  // It fails by nothing but traits.
};

class LiveTraits {
 public:
  // Unless `may_probe`, the kernel is given no inputs but those of its trials.
  LiveTraits(std::unique_ptr<Kernel> kernel, Tier tier, bool may_probe)
      : kernel_(std::move(kernel)), tier_(tier), may_probe_(may_probe) {}

  // It is called under the profile that the last trial was judged by.
  Kernel& Callee() { return kernel_; }

  DeclaredRun Run(const Trial& trial, const Profile& profile, const Execution& execution);

  // `profile` with the traits that were found, under which the kernel is called from now on.
  Profile InForce(const Profile& profile) { return Assume(profile); }

  // By `profile` alone, as befits a known failure.
  DeclaredRun RunAsStated(const Trial& trial, const Profile& profile, const Execution& execution);

  // Declares the shortcuts that probes of every kind show, whether or not a trial needs them, and
  // measures the rest of the arithmetic.
  MeasuredArithmetic Survey(const Profile& profile);

  const Declarations& Declared() const { return declared_; }

 private:
  class Search;

  Profile Assume(const Profile& profile, std::span<const KernelTrait> more = {});
  TrialRun Rejudge(const TrialRun& run, Trial trial, const Profile& assumed,
                   const Execution& execution);
  void RetractIfContradicted(const Trial& trial, const Profile& profile, const Execution& execution,
                             DeclaredRun& done);
  std::vector<Case> Completed(std::span<const Case> inputs);
  const std::vector<Case>& ShortcutProbes(size_t variant, const std::string& kind);

  DeclaredKernel kernel_;
  Tier tier_;
  bool may_probe_;
  Declarations declared_;
  int unexplained_ = 0;  // Failures.
  int measured_in_vain_ = 0;
  std::map<std::pair<size_t, std::string>, std::vector<Case>> probes_;  // By variant and kind.
  std::map<std::pair<const Case*, std::string>, std::vector<KernelTrait>> probed_;  // And contract.
};

}  // namespace lastbit
