// The judge that needs no GPU, and the twin that the GPU's is held to.
#pragma once

#include <memory>

#include "verify/ops/attention/judge.h"

namespace lastbit {

// The arguments must outlive it.
std::unique_ptr<TileJudge> MakeCpuJudge(const AttentionProblem& problem,
                                        const StoredOutputs& outputs);

}  // namespace lastbit
