// `lastbit verify --kernel`.
#pragma once

#include "verify/command/commands.h"
#include "verify/result.h"

namespace lastbit {

// Prints findings as it goes, and returns a result for every trial.
std::vector<CaseResult> VerifyKernel(const VerifyOptions& options);

// Prints the ids of the trials that VerifyKernel would run.
void ListTrials(const VerifyOptions& options);

}  // namespace lastbit
