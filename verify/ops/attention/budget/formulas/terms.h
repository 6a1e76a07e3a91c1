// The vocabulary of an allowance.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "support/larger.h"
#include "support/names.h"

namespace lastbit {

enum class Term {
  kScores,
  kScale,
  kExp,
  kWeightRounding,
  kWeightUnderflow,
  kValueAccumulation,
  kDenominator,
  kPartials,
  kMerge,
  kSink,
  kOutputRounding,
};
constexpr auto NamesOf(Term) {
  return Names("score accumulation", "scale", "exp and rescaling", "weight rounding",
               "weight underflow", "value accumulation", "denominator", "partials", "merge", "sink",
               "output rounding");
}

// The budget's own rounding: fp32 sums of up to kChunkKeys magnitudes, and the fp64 reference.
inline constexpr double kEvaluationError = 0x1p-12;

// Weights under this are left out of the fp32 sums. The budget's floor covers them, and with them
// the exponentials that a kernel flushes to zero.
inline constexpr double kNegligibleWeight = 0x1p-100;

inline double LogAddExp(double a, double b) {
  const double high = std::max(a, b);
  return std::isinf(high) ? high : high + std::log1p(std::exp(std::min(a, b) - high));
}

// An allowance, term by term.
struct Terms {
  std::array<double, NamesOf(Term{}).size()> values = {};

  double& operator[](Term term) { return values[static_cast<size_t>(term)]; }
  double operator[](Term term) const { return values[static_cast<size_t>(term)]; }
  // Infinite if the contract allows anything.
  double Total() const {
    double total = 0;
#pragma GCC unroll 16
    for (const double value : values) total += value;
    return Smaller<double>(total * (1 + kEvaluationError), INFINITY);
  }
  Term Dominant() const {
    size_t largest = 0;
    for (size_t i = 1; i < values.size(); ++i) largest = values[largest] < values[i] ? i : largest;
    return static_cast<Term>(largest);
  }
};

// Round-to-nearest errors: what they can reach together, and their sub-Gaussian deviation.
struct Scatter {
  double worst = 0;
  double deviation = 0;
};

// With 2 exp(-z^2 / 2) for each of 8 * 10^10 events, a run's chance of a false alarm is under 1e-9.
inline constexpr double kDeviations = 9.7;

// A rounding error that is uniform on [-h, h] is sub-Gaussian with deviation h / sqrt(3).
inline constexpr double kUniformDeviation = 0.57735026918962584;

// What two independent scatters stay within, but for the tight tier's false-alarm probability. A
// deviation that overflowed to NaN is passed over.
inline double Reach(const Scatter& a, const Scatter& b = {}) {
  const double apart =
      Smaller(kDeviations * a.deviation, a.worst) + Smaller(kDeviations * b.deviation, b.worst);
  return Smaller(kDeviations * std::sqrt(a.deviation * a.deviation + b.deviation * b.deviation),
                 apart);
}

}  // namespace lastbit
