// Recipes drawn at random, for testing budgets and the search for recipes.
#pragma once

#include "emulator/attention/recipe.h"
#include "support/random.h"

namespace lastbit {

// A valid recipe that keeps the `generic` contract.
Recipe RandomRecipe(Random& random);

// Adds what FlashAttention-3 and Triton kernels do: other origins of tiles, plans, merges and
// sinks.
void DrawLibraryHabits(Random& random, Recipe& recipe);

// Adds some shortcuts and conventions, which need the keys that GenericContractFor gives.
void DrawShortcuts(Random& random, Recipe& recipe);

}  // namespace lastbit
