// Floating-point formats as data, and the one routine that rounds to them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "support/names.h"

namespace lastbit {

// Which encodings are not finite numbers.
enum class Specials {
  kIeee,             // The top exponent holds infinities and NaNs.
  kAllOnesNan,       // No infinities; the largest magnitude is NaN.
  kNegativeZeroNan,  // No infinities; the code for -0 is the only NaN.
  kNone,             // Every code is a finite number.
  kExponentOnly,     // No sign, zero or subnormals; the largest code is NaN.
};

// 2^exponent, for exponents in the normal range of a double.
constexpr double Pow2(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// floor(log2 |x|) of a normal double; -1023 for zero and 1024 for infinity and NaN.
constexpr int ExponentOf(double x) {
  return static_cast<int>(std::bit_cast<uint64_t>(x) >> 52 & 0x7FF) - 1023;
}

// The NaN that NVIDIA's instructions return.
inline constexpr float kGpuNan = std::bit_cast<float>(0x7FFFFFFF);

struct Format {
  std::string_view name;
  int exponent_bits;
  int fraction_bits;
  int bias;
  Specials specials;

  constexpr int MagnitudeBits() const { return exponent_bits + fraction_bits; }
  constexpr int Bits() const {
    return MagnitudeBits() + (specials == Specials::kExponentOnly ? 0 : 1);
  }
  // The exponent of the smallest normal number.
  constexpr int MinExponent() const { return (specials == Specials::kExponentOnly ? 0 : 1) - bias; }
  constexpr double MinNormal() const { return Pow2(MinExponent()); }
  // floor(log2 |x|), except that zero and subnormals keep the smallest normal exponent.
  constexpr int StoredExponent(double x) const { return std::max(ExponentOf(x), MinExponent()); }
  // The largest relative error of rounding a normal number to nearest.
  constexpr double UnitRoundoff() const { return Pow2(-fraction_bits - 1); }
  // The largest error of rounding to nearest any number no larger than |x|.
  constexpr double HalfUlp(double x) const {
    return Pow2(std::max(ExponentOf(x), MinExponent()) - fraction_bits - 1);
  }
  // The code of the largest finite number.
  constexpr uint32_t MaxCode() const {
    const uint32_t all_ones = (uint32_t{1} << MagnitudeBits()) - 1;
    if (specials == Specials::kIeee) return all_ones - (uint32_t{1} << fraction_bits);
    const bool top_is_nan =
        specials == Specials::kAllOnesNan || specials == Specials::kExponentOnly;
    return top_is_nan ? all_ones - 1 : all_ones;
  }
  double Max() const;

  constexpr bool operator==(const Format& other) const {
    return exponent_bits == other.exponent_bits && fraction_bits == other.fraction_bits &&
           bias == other.bias;
  }
};

inline constexpr Format kFp32{"fp32", 8, 23, 127, Specials::kIeee};
inline constexpr Format kFp16{"fp16", 5, 10, 15, Specials::kIeee};
inline constexpr Format kBf16{"bf16", 8, 7, 127, Specials::kIeee};
inline constexpr Format kE4m3{"e4m3fn", 4, 3, 7, Specials::kAllOnesNan};
inline constexpr Format kE4m3Fnuz{"e4m3fnuz", 4, 3, 8, Specials::kNegativeZeroNan};
inline constexpr Format kE5m2{"e5m2", 5, 2, 15, Specials::kIeee};
inline constexpr Format kE5m2Fnuz{"e5m2fnuz", 5, 2, 16, Specials::kNegativeZeroNan};
inline constexpr Format kE2m1{"e2m1", 2, 1, 1, Specials::kNone};
inline constexpr Format kE8m0{"e8m0", 8, 0, 127, Specials::kExponentOnly};

inline constexpr std::array kFormats = {kFp32, kFp16,     kBf16, kE4m3, kE4m3Fnuz,
                                        kE5m2, kE5m2Fnuz, kE2m1, kE8m0};

const Format& FormatNamed(std::string_view name);

enum class Rounding { kNearestEven, kTiesAway, kTowardZero };
constexpr auto NamesOf(Rounding) { return Names("nearest-even", "ties-away", "toward-zero"); }

enum class Overflow {
  kSaturate,   // The largest finite number, for infinities too.
  kNonFinite,  // Infinity, else NaN, else the largest finite number: the first that exists.
};

// Rounds `x` once and returns its encoding in `to`. The host's rounding mode has no effect.
// - NaN stays NaN, except in e2m1, which has none and gives -0.
// - -0 becomes +0 where `to` has only one zero.
// - Rounding toward zero never overflows a finite number.
// - In e8m0, as in ml_dtypes, zero and negative numbers become NaN, ties go up, and code 0 also
//   takes every positive number below 2^-127.
uint32_t Round(double x, const Format& to, Rounding mode, Overflow overflow);

// The value of a code. Every format fits a float exactly.
float Decode(uint32_t code, const Format& from);

inline float RoundTo(double x, const Format& to, Rounding mode, Overflow overflow) {
  return Decode(Round(x, to, mode, overflow), to);
}

}  // namespace lastbit
