// Soft caps, ALiBi and bias: the reference's scores, and how far a kernel's can be from them.
// docs/variants.md derives each term.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "verify/ops/attention/budget/formulas/precision.h"

namespace lastbit {

// What one score is made of: s = capped + alibi + bias.
struct ScoreParts {
  double scaled = 0;     // x = sm_scale * q.k
  double capped = 0;     // cap * tanh(x / cap), or x.
  double cap_slope = 1;  // Its derivative by x.
  double added = 0;      // |alibi| + |bias|
  double ramp = 0;       // |slope| (j + |the origin|)

  // The derivative of s by ln(sm_scale).
  double Tilt() const { return scaled * cap_slope; }
};

// Of one row.
struct Alibi {
  double slope = 0;
  int64_t zero = 0;  // The position at which it adds nothing.
};

// 1 - tanh(y)^2, with no cancellation.
inline double SquaredSech(double y) {
  const double small = std::exp(-2 * std::fabs(y));
  return 4 * small / ((1 + small) * (1 + small));
}

// Returns the score of the key at position `key` of the request's list.
inline double RuledScore(double scaled, double cap, const Alibi& line, int64_t key, double bias,
                         ScoreParts& parts) {
  const double alibi = line.slope * static_cast<double>(key - line.zero);
  parts = {.scaled = scaled,
           .capped = cap > 0 ? cap * std::tanh(scaled / cap) : scaled,
           .cap_slope = cap > 0 ? SquaredSech(scaled / cap) : 1,
           .added = std::fabs(alibi) + std::fabs(bias),
           .ramp = std::fabs(line.slope) * static_cast<double>(key + std::abs(line.zero))};
  return parts.capped + alibi + bias;
}

// The most that the cap lets through of an error in x, as its share. tanh is steepest at the point
// nearest to 0 that the error can reach.
inline double SteepestCapSlope(const ScoreParts& parts, double cap, double error) {
  if (cap == 0) return 1;
  // The slope's logarithm moves by at most 2 for each unit of x / cap, and e^2d <= 1 + 4d here.
  const double reach = error / cap;
  if (reach <= 0.5) return std::min(parts.cap_slope * (1 + 4 * reach), 1.0);
  return SquaredSech(std::max(std::fabs(parts.scaled) / cap - reach, 0.0));
}

// What the steps after the dot product add to a score's error:
//
//   max(tau |c|, (e + 13u) cap)  +  3u g |x|  +  6u |c|  +  10u (|alibi| + |bias|)  +  u ramp
//
// c is the capped score, g is `cap_slope`, tau is `tanh_error`, and e an exponential's error. The
// first two terms are there only with a cap. `error` bounds what x has gathered before.
inline double ScoreRuleError(const ScoreParts& parts, double error, const Precision& precision) {
  const double cap = precision.softcap;
  double size = std::fabs(parts.capped);
  double capping = 0;
  if (cap > 0) {
    const double argument = 3 * kU32 * (std::fabs(parts.scaled) + error);
    const double slope = SteepestCapSlope(parts, cap, error + argument);
    size = std::min(size + slope * (error + argument), cap);
    capping = slope * argument +
              std::max(precision.tanh_error * size, (precision.exp_error + 13 * kU32) * cap);
  }
  return capping + kU32 * (6 * size + 10 * parts.added + parts.ramp);
}

}  // namespace lastbit
