// Recognises tensors that were widened to fp32 after the kernel ran, as by `out.float()`.
#pragma once

#include "verify/ops/attention/judge.h"

namespace lastbit {

// For a case that failed: a note, if it would not have in the 16-bit type that holds its fp32
// outputs or queries exactly. The verdict stands, since a kernel that promises fp32 and rounds to
// 16 bits looks the same.
std::optional<std::string> WideningNote(const AttentionProblem& problem,
                                        std::span<const RowTile> tiles,
                                        const StoredOutputs& outputs, const Standard& standard,
                                        const Execution& execution);

}  // namespace lastbit
