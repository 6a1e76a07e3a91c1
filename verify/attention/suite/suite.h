#pragma once

#include "verify/attention/contract.h"
#include "verify/live/trial.h"

namespace lastbit {

// The trials for one path of an attention kernel, cheapest families first.
std::vector<Trial> AttentionSuite(const Abilities& abilities, const Contract& contract,
                                  SuiteSize size, uint64_t seed);

}  // namespace lastbit
