// Decode and RoundTo over whole arrays, vectorised.
#pragma once

#include <cstddef>
#include <span>

#include "numerics/format.h"

namespace lastbit {

// Decodes consecutive little-endian codes, which need no alignment. Four-bit codes are packed in
// pairs, the even one in the low nibble.
void DecodeArray(const std::byte* codes, const Format& from, std::span<float> values);

// Rounds in place, to nearest even. Magnitudes beyond the format's range follow `overflow`.
void RoundArray(std::span<float> values, const Format& to, Overflow overflow);

// The same in any rounding mode.
void RoundArray(std::span<float> values, const Format& to, Rounding mode, Overflow overflow);

// Rounds to nearest even and writes little-endian codes. `to` is at least a byte wide. Returns the
// end of what it wrote.
std::byte* EncodeArray(std::span<const float> values, const Format& to, Overflow overflow,
                       std::byte* codes);

// The largest magnitude, or infinity if any value is infinite or NaN.
float LargestMagnitude(std::span<const float> values);

}  // namespace lastbit
