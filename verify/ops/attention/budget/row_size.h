// The test of each row's size, over a tile.
#pragma once

#include "verify/ops/attention/budget/formulas/row_size.h"
#include "verify/ops/attention/budget/tile_budget.h"

namespace lastbit {

// `budget` must be measured.
PerLane<SizeTest> TestSizes(const TileBudget& budget, const TileOutputs& outputs);

}  // namespace lastbit
