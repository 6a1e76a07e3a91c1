// The partial sums of each channel of a tile.
#pragma once

#include "verify/ops/attention/budget/oracle.h"
#include "verify/ops/attention/budget/tile_sums.h"

namespace lastbit {

// Laid out [channel][kTileRows].
Array<ValueChain> MeasureValueChains(const TileOracle& oracle, const Precision& precision,
                                     const TileSums& sums);

}  // namespace lastbit
