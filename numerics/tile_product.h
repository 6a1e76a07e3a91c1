// Matrix-unit products over a tile of rows: the emulator's hot loop, and its slow twin.
#pragma once

#include <cstddef>

#include "numerics/format.h"
#include "numerics/matrix_unit.h"
#include "numerics/tile_rows.h"

namespace lastbit {

// sums[column][row] = Dot(left[k][row], right[column * column_stride + k * depth_stride], sums)
// over k < depth. One of the two strides is 1.
struct TileProduct {
  MatrixUnit unit;
  Format operands;
  const float* left;
  const float* right;
  ptrdiff_t column_stride;
  ptrdiff_t depth_stride;
  int depth;
  int columns;
};

void MultiplyTile(const TileProduct& product, float* sums);

// The same bits from one call of Dot for each element.
void MultiplyTileSlowly(const TileProduct& product, float* sums);

// values[index][row] *= factors[row], for index < count.
void ScaleTile(const float* factors, int count, float* values);

}  // namespace lastbit
