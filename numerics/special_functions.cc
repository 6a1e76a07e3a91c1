#include "numerics/special_functions.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <vector>

#include "numerics/format.h"
#include "numerics/special_function_tables.h"

namespace lastbit {
namespace {

constexpr int kFractionBits = 23;
constexpr int64_t kFractionMask = (int64_t{1} << kFractionBits) - 1;
constexpr int kOffsetBits = 17;  // Of the position inside a table segment.
constexpr int64_t kOffsetMask = (int64_t{1} << kOffsetBits) - 1;

// The hardware squares the offset with a multiplier that drops the low bits of each partial
// product.
int64_t TruncatedSquare(int64_t offset) {
  static const std::vector<uint16_t> kSquares = [] {
    std::vector<uint16_t> squares(kOffsetMask + 1);
    for (uint32_t u = 0; u < squares.size(); ++u) {
      uint32_t total = 0;
      for (int bit = 0; bit < kOffsetBits; ++bit) total += (u >> bit & 1) * (u >> (18 - bit));
      squares[u] = total / 2;
    }
    return squares;
  }();
  return kSquares[offset];
}

int64_t FractionOf(float x) { return std::bit_cast<uint32_t>(x) & kFractionMask; }

float Scaled(int64_t integer, int exponent) {
  return static_cast<float>(static_cast<double>(integer) * Pow2(exponent));
}

}  // namespace

float Ex2Ftz(float x) {
  if (std::isnan(x)) return kGpuNan;
  if (x >= 128) return INFINITY;
  if (x <= -127) return 0;
  // Fixed point. A negative argument is complemented rather than negated, unless it is an integer.
  auto fixed = static_cast<int64_t>(std::fabs(x) * 0x1p23F);
  if (x < 0) fixed = (fixed & kFractionMask) == 0 ? -fixed : ~fixed;
  const auto whole = static_cast<int>(fixed >> kFractionBits);
  if (whole < kFp32.MinExponent()) return 0;
  const Segment& segment = kEx2Segments[(fixed & kFractionMask) >> kOffsetBits];
  const int64_t offset = fixed & kOffsetMask;
  const int64_t sum = segment.constant * 8192 + segment.linear * offset +
                      segment.quadratic * TruncatedSquare(offset) + kEx2Bias;
  return Scaled(sum >> 15, whole - kFractionBits);
}

float Ex2(float x) {
  if (!(x < -126)) return Ex2Ftz(x);
  const float root = Ex2Ftz(x * 0.5F);
  return root * root;
}

float Lg2Ftz(float x) {
  if (std::fabs(x) < FLT_MIN) return -INFINITY;
  if (!(x > 0)) return kGpuNan;
  if (std::isinf(x)) return x;
  if (x == 1) return 0;
  constexpr int kPoint = 36;
  const Segment& segment = kLg2Segments[FractionOf(x) >> kOffsetBits];
  const int64_t offset = FractionOf(x) & kOffsetMask;
  const int64_t sum = segment.constant * 4096 + segment.linear * offset +
                      2 * segment.quadratic * TruncatedSquare(offset) + kLg2Bias;
  const int64_t fixed = (sum >> 2) + ExponentOf(x) * (int64_t{1} << kPoint);
  const auto magnitude = static_cast<double>(fixed < 0 ? ~fixed : fixed);
  const float chopped =
      RoundTo(magnitude * Pow2(-kPoint), kFp32, Rounding::kTowardZero, Overflow::kNonFinite);
  return fixed < 0 ? -chopped : chopped;
}

float RcpFtz(float x) {
  if (std::isnan(x)) return kGpuNan;
  if (std::fabs(x) < FLT_MIN) return std::copysign(INFINITY, x);
  if (std::isinf(x)) return std::copysign(0.0F, x);
  // This table has twice as many segments, so its offsets are a bit shorter.
  const Segment& segment = kRcpSegments[FractionOf(x) >> (kOffsetBits - 1)];
  const int64_t offset = FractionOf(x) & (kOffsetMask >> 1);
  const int64_t sum = segment.constant * 8192 + segment.linear * offset +
                      segment.quadratic * TruncatedSquare(2 * offset) + kRcpBias;
  const double magnitude = static_cast<double>(sum >> 15) * Pow2(-24 - ExponentOf(x));
  return std::copysign(magnitude < FLT_MIN ? 0.0F : static_cast<float>(magnitude), x);
}

float TanhApprox(float x) {
  if (std::isnan(x)) return kGpuNan;
  if (std::fabs(x) >= 8) return std::copysign(1.0F, x);
  if (std::fabs(x) < Pow2(kFirstTanhBinade)) return x;
  const int binade = ExponentOf(x) - kFirstTanhBinade;
  int64_t first_segment = 0;
  for (int below = 0; below < binade; ++below)
    first_segment += int64_t{1} << kTanhSegmentBits[below];
  // The fraction's lowest bits are not read.
  const int64_t place = FractionOf(x) >> (kFractionBits - kOffsetBits - kTanhSegmentBits[binade]);
  const auto& [segment, exponent] = kTanhSegments[first_segment + (place >> kOffsetBits)];
  const int64_t offset = place & kOffsetMask;
  const int64_t sum = segment.constant * 65536 + segment.linear * offset +
                      4 * segment.quadratic * TruncatedSquare(offset);
  const double magnitude = static_cast<double>(sum >> 16) * Pow2(exponent - kFractionBits);
  return std::copysign(RoundTo(magnitude, kFp32, Rounding::kTowardZero, Overflow::kNonFinite), x);
}

float DivFullScale(float b) {
  return std::fabs(b) < FLT_MIN ? 0x1p24F : std::fabs(b) > 0x1p126F ? 0.25F : 1.0F;
}

float DivFull(float a, float b) {
  const float scale = DivFullScale(b);
  const float quotient = (a * scale) * RcpFtz(b * scale);
  return std::isnan(quotient) ? kGpuNan : quotient;
}

}  // namespace lastbit
