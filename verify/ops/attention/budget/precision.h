// From a contract and a case to the plain numbers that the formulas take.
#pragma once

#include "verify/ops/attention/budget/formulas/precision.h"
#include "verify/profile/contract.h"

namespace lastbit {

Precision PrecisionOf(const Contract& contract, const AttentionProblem& problem);

}  // namespace lastbit
