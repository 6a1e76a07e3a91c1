// How many splits the plans `dynamic` and `segments` launch.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/attention/recipe.h"

namespace lastbit {

// FlashAttention-3, for each request: its share of the batch's tiles, up to a limit for the call.
std::vector<int64_t> DynamicSplitCounts(const AttentionProblem& problem, const Recipe& recipe);

// AITER's Triton kernels, for every request alike.
int64_t SegmentCount(const AttentionProblem& problem, const Recipe& recipe);

}  // namespace lastbit
