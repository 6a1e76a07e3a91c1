#pragma once

#include "emulator/attention/problem.h"
#include "verify/engine/call_facts.h"

namespace lastbit::symptoms {

// suite/adjust.cc knows the properties by the names that this gives them.
CallFacts AttentionFacts(const Case& call, const AttentionProblem& problem,
                         std::span<const float> row_ratios);

}  // namespace lastbit::symptoms
