// Making sure that a saved failure comes again. A kernel keeps its state from trial to trial, so
// the cause of a failure may lie in an earlier one.
#pragma once

#include <chrono>

#include "verify/run/run_trial.h"

namespace lastbit {

class Isolator {
 public:
  Isolator(Kernel& kernel, Execution execution)
      : kernel_(kernel), execution_(std::move(execution)) {}

  // Whether the calls of `failed` fail again when the kernel starts afresh.
  bool Recurs(const TrialRun& failed, const Profile& profile);

  // Whether the call that failed does so without those before it.
  bool RecursAlone(const TrialRun& failed, const Profile& profile);

  // If `failed` does not recur, finds a trial among `earlier` after which it does, and puts that
  // trial's calls in front of its own. A note says what was found. Returns whether it recurs now.
  bool Isolate(TrialRun& failed, std::span<const Trial> earlier, const Profile& profile);

 private:
  using Clock = std::chrono::steady_clock;

  // Runs `before` and then the calls of `failed`, as one sequence.
  TrialRun Repeat(const TrialRun& failed, std::vector<Case> before, const Profile& profile);
  const Trial* FindCause(const TrialRun& failed, std::span<const Trial> earlier,
                         const Profile& profile);

  Kernel& kernel_;
  Execution execution_;
  Clock::duration search_time_left_ = std::chrono::seconds(30);  // In the whole run.
};

}  // namespace lastbit
