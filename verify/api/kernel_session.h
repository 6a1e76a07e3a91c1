// A live kernel with the trials chosen for it, and everything that is done about each of them.
#pragma once

#include <future>
#include <map>

#include "verify/api/failure_saver.h"
#include "verify/api/options.h"
#include "verify/profile/profile.h"
#include "verify/report/known_failures.h"
#include "verify/run/live_traits.h"
#include "verify/run/run_watch.h"
#include "verify/run/saved_trial.h"

namespace lastbit {

class KernelSession {
 public:
  // The first few failures are isolated, shrunk and saved. kEvery saves later ones as they are.
  // With kNothing, none is even diagnosed.
  enum class Saving { kFirstFew, kEvery, kNothing };

  // `chosen_profile`, if given, stands for the one that the options name.
  KernelSession(VerifyOptions options, Saving saving, KnownFailures known = {},
                const std::optional<Profile>& chosen_profile = {});

  std::vector<std::string> Ids() const;

  // Trials may be run in any order, but are quickest in that of Ids. A known failure is neither
  // diagnosed nor saved.
  CaseResult Run(size_t index, const Execution& execution);

  // The errors and new failures so far.
  int64_t FailureCount() const { return failures_; }

  // A line that names the parameters that have kept their defaults so far. Empty if there are none.
  std::string IdleParametersText() const;
  const std::vector<std::string>& Warnings() const { return warnings_; }

  // From the trials so far. What is wrong comes before what a contract could allow.
  std::vector<RunFinding> Findings();
  // The same, after new calls have tested each finding's condition and made a small case for it.
  std::vector<RunFinding> ConfirmedFindings();
  LiveTraits& Traits() { return *traits_; }
  const std::vector<Profile>& Profiles() const { return profiles_; }

 private:
  using Clock = std::chrono::steady_clock;

  std::vector<SavedTrial> SuiteTrials() const;
  std::vector<SavedTrial> FileTrials(std::span<const std::string> files) const;
  void StartMaking(size_t index);
  Trial Take(size_t index);
  void ExcuseUnusableLibrary(size_t variant, TrialRun& run);
  std::string RerunOf(const SavedTrial& origin, const SavedTrial* with) const;
  void FollowUp(DeclaredRun& declared, size_t index, const Execution& execution);
  LoggedCall* Log(const DeclaredRun& declared, size_t index);
  void Confirm(FailureGroup& group, Clock::time_point deadline);
  std::vector<RunFinding> FindingsOf(std::span<const FailureGroup> groups) const;

  VerifyOptions options_;
  Saving saving_;
  KnownFailures known_;
  std::unique_ptr<LiveTraits> traits_;
  Kernel* kernel_ = nullptr;        // That of `traits_`.
  size_t traits_variant_ = 0;       // The last that showed a trait.
  std::vector<Profile> profiles_;   // One for each of the kernel's variants.
  std::vector<SavedTrial> trials_;  // Those of the suite have no files.
  std::vector<std::string> warnings_;

  std::unique_ptr<FailureSaver> saver_;
  FailureLog log_;
  Diagnostician diagnostician_;
  std::vector<Trial> earlier_;  // That the kernel has been given.
  LseWatch lse_watch_;
  std::map<size_t, bool> is_usable_;  // By variant, once that is known.
  int64_t failures_ = 0;
  Clock::duration trial_time_ = {};
  Clock::duration shrinking_time_ = {};
  int time_outs_ = 0;
  bool has_run_ = false;

  // A trial's calls are made while the one before is running.
  std::optional<size_t> making_;
  std::shared_future<std::vector<Case>> made_;
};

}  // namespace lastbit
