// The pass over a tile's values: the reference, and the sums that the budget multiplies.
#pragma once

#include "verify/ops/attention/budget/key_errors.h"
#include "verify/ops/attention/budget/ties.h"

namespace lastbit {

// Leaves out the rows and the chains. `ties` is null for the worst case.
TileSums SumValues(const TileOracle& oracle, const KeyErrors& errors, const Precision& precision,
                   const WeightTies* ties);

}  // namespace lastbit
