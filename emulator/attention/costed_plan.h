// The split plan `costed`, of Ascend's MLA decode.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/attention/recipe.h"

namespace lastbit {

// A request's rows are cut into bands, and each band has splits of its own.
struct CostedPlan {
  int64_t band_rows = 1;
  std::vector<std::vector<std::vector<int64_t>>> starts;  // By request and band; never empty.
};

CostedPlan PlanByCost(const AttentionProblem& problem, const Recipe& recipe);

}  // namespace lastbit
