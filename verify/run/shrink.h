// Making a live failure small enough to read.
#pragma once

#include <chrono>
#include <optional>

#include "verify/run/run_trial.h"

namespace lastbit {

// A run of one smaller call that fails in the same way, found with a bounded number of calls to
// the kernel, of which none starts after `deadline`. Nothing if there is none, as when the failure
// needs a sequence.
std::optional<TrialRun> Shrink(Kernel& kernel, const TrialRun& failed, const Profile& profile,
                               const Execution& execution,
                               std::chrono::steady_clock::time_point deadline);

}  // namespace lastbit
