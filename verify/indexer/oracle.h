// The indexer's logits in fp64. With e4m3 operands every dot product is exact.
#pragma once

#include "emulator/indexer/problem.h"

namespace lastbit {

// One logit, as the sum over heads of x = scale * weight * max(0, query . key).
struct LogitSums {
  double value = 0;      // The sum of x.
  double magnitude = 0;  // Of |x|.
  double squares = 0;    // Of x^2.
};

// One for each key of the token's span.
std::vector<LogitSums> ReferenceLogits(const IndexerProblem& problem, int64_t token, int threads);

}  // namespace lastbit
