#include "numerics/format.h"

#include <cmath>

namespace lastbit {
namespace {

constexpr int kDoubleFractionBits = 52;

uint32_t SignBit(const Format& format) {
  return format.specials == Specials::kExponentOnly ? 0 : uint32_t{1} << format.MagnitudeBits();
}

uint32_t NanCode(const Format& format) {
  const bool uses_sign =
      format.specials == Specials::kNegativeZeroNan || format.specials == Specials::kNone;
  return uses_sign ? SignBit(format) : (uint32_t{1} << format.MagnitudeBits()) - 1;
}

uint32_t OverflowCode(uint32_t sign, const Format& format, Overflow overflow) {
  if (overflow == Overflow::kSaturate || format.specials == Specials::kNone) {
    return sign | format.MaxCode();
  }
  return sign | (format.specials == Specials::kIeee ? format.MaxCode() + 1 : NanCode(format));
}

// significand / 2^shift, rounded to an integer. 1 <= shift <= 63.
uint64_t ShiftRounded(uint64_t significand, int shift, Rounding mode) {
  const uint64_t half = uint64_t{1} << (shift - 1);
  if (mode == Rounding::kNearestEven) significand += half - 1 + (significand >> shift & 1);
  if (mode == Rounding::kTiesAway) significand += half;
  return significand >> shift;
}

}  // namespace

double Format::Max() const { return Decode(MaxCode(), *this); }

uint32_t Round(double x, const Format& to, Rounding mode, Overflow overflow) {
  const bool exponent_only = to.specials == Specials::kExponentOnly;
  if (std::isnan(x) || (exponent_only && x <= 0)) return NanCode(to);
  const uint32_t sign = std::signbit(x) ? SignBit(to) : 0;
  if (std::isinf(x)) return OverflowCode(sign, to, overflow);

  // A zero or subnormal double is read as about 2^-1023, which every format rounds to zero.
  constexpr uint64_t kImplicitBit = uint64_t{1} << kDoubleFractionBits;
  const uint64_t significand = (std::bit_cast<uint64_t>(x) & (kImplicitBit - 1)) | kImplicitBit;
  const int exponent = std::max(ExponentOf(x), to.MinExponent());
  const int shift = kDoubleFractionBits - to.fraction_bits + exponent - ExponentOf(x);

  // The implicit bit, and a carry out of the fraction, both add into the exponent field.
  uint64_t code = (static_cast<uint64_t>(exponent - to.MinExponent()) << to.fraction_bits) +
                  ShiftRounded(significand, std::min(shift, 63), mode);
  if (exponent_only && code > 0) --code;

  if (code > to.MaxCode()) {
    return OverflowCode(sign, to, mode == Rounding::kTowardZero ? Overflow::kSaturate : overflow);
  }
  if (code == 0 && to.specials == Specials::kNegativeZeroNan) return 0;
  return sign | static_cast<uint32_t>(code);
}

float Decode(uint32_t code, const Format& from) {
  const uint32_t magnitude = code & ((uint32_t{1} << from.MagnitudeBits()) - 1);
  const bool negative = (code & SignBit(from)) != 0;
  if (magnitude > from.MaxCode()) {
    if (from.specials != Specials::kIeee || magnitude > from.MaxCode() + 1) return NAN;
    return negative ? -INFINITY : INFINITY;
  }
  if (from.specials == Specials::kNegativeZeroNan && negative && magnitude == 0) return NAN;

  const int field = static_cast<int>(magnitude >> from.fraction_bits);
  const uint32_t implicit_bit = uint32_t{1} << from.fraction_bits;
  const bool normal = field > 0 || from.specials == Specials::kExponentOnly;
  const uint32_t significand = (magnitude & (implicit_bit - 1)) | (normal ? implicit_bit : 0);
  const int exponent = normal ? field - from.bias : from.MinExponent();
  const auto value = static_cast<float>(significand * Pow2(exponent - from.fraction_bits));
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (negative ? uint32_t{1} << 31 : 0));
}

}  // namespace lastbit
