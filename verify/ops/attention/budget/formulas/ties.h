// Which roundings may go the same way. The tight tier adds errors in quadrature only between
// classes; within one they add up in full.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "numerics/format.h"

namespace lastbit {

// Numbers whose significands agree to a sixteenth of a unit in the last place share a class. Wide
// formats get coarser classes than that, which only widens the budget.
inline constexpr int kMostTieClassBits = 11;
inline constexpr int kMostTieClasses = 1 << kMostTieClassBits;

inline int TieClassBits(const Format& format) {
  return std::min(format.fraction_bits + 4, kMostTieClassBits);
}

// The class of `value` when it is rounded to `format`.
inline int TieClass(double value, const Format& format) {
  const int bits = TieClassBits(format);
  // To nearest, so that noise does not part the copies of a short number.
  const uint64_t rounded = (std::bit_cast<uint64_t>(value) >> (51 - bits)) + 1;
  return static_cast<int>(rounded >> 1 & ((uint64_t{1} << bits) - 1));
}

// The same, in fewer instructions. `value` is normal.
inline int TieClass(float value, const Format& format) {
  const int bits = TieClassBits(format);
  const uint32_t rounded = std::bit_cast<uint32_t>(value) + (1U << (22 - bits));
  return static_cast<int>(rounded >> (23 - bits) & ((1U << bits) - 1));
}

// A weight is rounded as exp(score - some maximum). Keys are classed three times: by score, for
// those that meet the same maximum; by score less the maximum of the block before, for those that
// meet a moving maximum alike, as on a ramp; and by score less the key before, for a pattern that
// repeats at other levels.
inline constexpr int kClassings = 3;

// A block of keys whose best weight is this far under the row's best does not set the maximum
// that the keys after it are compared with.
inline constexpr double kInsignificant = 0x1p-16;

// Short rows need few classes, and clearing many would cost more than the row.
inline int ClassCount(int64_t keys, const Format& weights) {
  const auto ample = std::bit_ceil(static_cast<uint64_t>(16 * keys + 1));
  return static_cast<int>(std::min(ample, uint64_t{1} << TieClassBits(weights)));
}

// Partials are kept to find ties among them, up to this many.
inline constexpr int kMostKeptPartials = 256;

// R. `kept` is the part of P that those partials have; the rest adds up in full.
inline double SpreadOfPartials(double over_classes, double split_total, double kept) {
  return over_classes + std::max(split_total - kept, 0.0);
}

}  // namespace lastbit
