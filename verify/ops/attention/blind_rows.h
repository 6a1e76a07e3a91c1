// The tight tier's last test, of the rows in which no other would see zeros.
#pragma once

#include "verify/ops/attention/judge.h"

namespace lastbit {

// Holds each to the range of a mean of its values, and marks those that this decides. Either
// judge leaves this to the CPU.
void JudgeBlindRows(const AttentionProblem& problem, std::span<const RowTile> tiles,
                    const StoredOutputs& outputs, const Standard& standard, int threads,
                    std::span<JudgedRow> rows, Judgement& judgement);

}  // namespace lastbit
