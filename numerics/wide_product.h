// Vector paths for the matrix units whose sums do not fit tile_product.cc's 32-bit lanes.
#pragma once

#include "numerics/tile_product.h"

namespace lastbit {

// MultiplyTile, for any unit but kIeee.
void MultiplyTileWidely(const TileProduct& product, float* sums);

}  // namespace lastbit
