#pragma once

#include <algorithm>
#include <cmath>

namespace lastbit {

// error / allowance. It is 0 for no error, and infinite for one that is not finite.
inline double Ratio(double error, double allowance) {
  if (!std::isfinite(error)) return INFINITY;
  return error == 0 ? 0 : std::fabs(error) / allowance;
}

// For CaseResult::row_ratios. A ratio just above 1 stays above.
inline float RowRatio(double ratio) {
  const auto stored = static_cast<float>(ratio);
  return ratio > 1 ? std::max(stored, 1 + 0x1p-23F) : stored;
}

}  // namespace lastbit
