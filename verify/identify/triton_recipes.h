// What Triton 3.6 makes of the usual ways of writing attention, read from its sm_90 code.
#pragma once

#include <vector>

#include "emulator/attention/recipe.h"

namespace lastbit {

// Sets every step from a score to the output to what tl.exp, or tl.exp2, and an online merge give.
void ComputeAsTriton(LseBase base, Recipe& recipe);

// Sets the row sum to that of tl.sum, where `warps` warps share each row of a tile.
void SumAsTriton(int warps, Recipe& recipe);

// Sets the products to those of tl.dot on e4m3, which for mma.sync it widens to fp16 itself.
void WidenFp8AsTriton(Recipe& recipe);

// For the search to start from: tl.exp or tl.exp2, with each usual tile and kind of merge, on
// 16-bit operands and on fp8 ones.
std::vector<Recipe> TritonRecipes();

}  // namespace lastbit
