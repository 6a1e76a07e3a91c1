// Tests a learnt condition with new calls. Each differs from one that fails in a single property.
#pragma once

#include <chrono>

#include "verify/run/failure_log.h"

namespace lastbit {

struct ConfirmationSettings {
  const Profile& profile;
  Tier tier;
  Execution execution;
  std::chrono::steady_clock::time_point deadline;
};

// `trial` is one of the group's, and can be adjusted. The new calls go into the log, and those that
// fail into the group too. Thresholds are bisected.
void ConfirmCondition(Kernel& kernel, const Trial& trial, const ConfirmationSettings& settings,
                      FailureLog& log, FailureGroup& group);

}  // namespace lastbit
