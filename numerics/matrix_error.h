// Worst-case errors of the matrix units. docs/budgets.md derives each entry.
#pragma once

#include "numerics/format.h"
#include "numerics/matrix_unit.h"

namespace lastbit {

// Summing n nonzero products in b blocks errs by at most (n * per_product + b * per_block) * M to
// first order, where M bounds every partial sum and 2 to the power of every product's exponent.
struct AccumulationError {
  int block_length;
  double per_product;
  double per_block;
  bool flushes_subnormals;  // Subnormal operands count as zero.
};

// A unit with no instruction for `operands` is taken to widen them to its 16-bit instruction, and
// fp32 operands to bypass the unit.
AccumulationError AccumulationErrorOf(MatrixUnit unit, const Format& operands);

}  // namespace lastbit
