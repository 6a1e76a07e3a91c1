// The tight tier's tests of gain and softmax scale, over a row, a request, a head and the case.
#pragma once

#include "verify/ops/attention/judge.h"

namespace lastbit {

// Adds the tests' results to the judgement, and marks the rows in which they would see zeros.
void JudgePools(const TileJudge& judge, std::span<const RowTile> tiles, const Standard& standard,
                int threads, JudgedRows& judged);

}  // namespace lastbit
