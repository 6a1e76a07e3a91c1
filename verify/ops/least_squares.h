#pragma once

#include <span>
#include <vector>

namespace lastbit {

struct LinearFit {
  std::vector<double> factors;   // One for each column.
  std::vector<double> residual;  // The target less their sum.
  int rank = 0;
};

// The sum of the columns that comes nearest to `target`. They need not be independent.
LinearFit LeastSquares(std::span<const std::vector<double>> columns,
                       std::span<const double> target);

}  // namespace lastbit
