// The probes of a measured tile.
#pragma once

#include "verify/ops/attention/budget/formulas/trend.h"
#include "verify/ops/attention/budget/tile_budget.h"

namespace lastbit {

// Each is of unit length or zero, and laid out [channel][kTileRows].
using TrendProbes = std::array<Array<double>, kTrends>;
TrendProbes ProbesOf(const TileBudget& budget);

}  // namespace lastbit
