// Quantisers: values become narrow codes and shared scales. All round to nearest even and
// saturate, and refuse values that are not finite.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "numerics/format.h"

namespace lastbit {

// Value i is about Decode(codes[i]) * scales[i / group size].
struct Quantized {
  std::vector<uint8_t> codes;
  std::vector<float> scales;
};

enum class Fp8Scale {
  kExact,       // The largest magnitude over the format's largest, in fp32; at least FLT_MIN.
  kPowerOfTwo,  // That, rounded up to a power of two.
};
constexpr auto NamesOf(Fp8Scale) { return Names("exact", "power-of-two"); }

// One fp32 scale for each `group` consecutive values; the last group may be short.
Quantized QuantizeGroups(std::span<const float> values, const Format& to, size_t group,
                         Fp8Scale rule);
Quantized QuantizeTensor(std::span<const float> values, const Format& to, Fp8Scale rule);

inline constexpr int kMxBlock = 32;

// A block whose largest magnitude is m * 2^t, with m in [1, 2), gets the scale 2^(t - top), where
// top is the exponent of the element format's largest number. The rules differ in when they
// double it.
enum class MxScale {
  kFloor,    // Never (OCP MX 1.0).
  kRoundUp,  // When the largest magnitude would otherwise be clipped.
  kEven,     // When m, rounded to the element's precision with ties up, is 2.
  kCeil,     // When m > 1.
};
constexpr auto NamesOf(MxScale) { return Names("floor", "round-up", "even", "ceil"); }

// The E8M0 code of a block's scale.
uint8_t MxScaleCode(float largest_magnitude, const Format& element, MxScale rule);

// Blocks of kMxBlock values. Each scale is a power of two that E8M0 holds.
Quantized QuantizeMx(std::span<const float> values, const Format& element, MxScale rule);

// Two four-bit codes a byte, the even one in the low nibble.
std::vector<uint8_t> PackNibbles(std::span<const uint8_t> codes);

}  // namespace lastbit
