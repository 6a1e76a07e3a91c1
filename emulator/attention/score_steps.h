// A kernel's fp32 steps from a dot product to a capped and biased score.
#pragma once

#include <span>

#include "emulator/attention/softmax_steps.h"

namespace lastbit {

float Tanh(TanhFunction function, float x);

// Replaces the dot products of one key, in each lane of `tile`, by scores in natural units, or
// in units of the cap if the recipe folds that.
void CapAndBias(const AttentionProblem& problem, const Recipe& recipe, const FoldedScales& folded,
                const RowTile& tile, int64_t position, std::span<float> scores);

}  // namespace lastbit
