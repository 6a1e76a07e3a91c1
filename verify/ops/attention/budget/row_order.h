// The order of each row's scores in a tile.
#pragma once

#include "verify/ops/attention/budget/formulas/row_order.h"
#include "verify/ops/attention/budget/ties.h"

namespace lastbit {

PerLane<RowOrder> MeasureRowOrders(const TileOracle& oracle, const WeightTies& ties,
                                   const Precision& precision);

}  // namespace lastbit
