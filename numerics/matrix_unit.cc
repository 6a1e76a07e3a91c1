#include "numerics/matrix_unit.h"

#include <array>
#include <cmath>

namespace lastbit {
namespace {

constexpr float kNan = std::bit_cast<float>(0x7FFFFFFF);
constexpr BlockRule kAmpereHalf{8, 24, 23, -132};
constexpr BlockRule kAdaFp8{16, 13, 13, -132};
constexpr BlockRule kHopperHalf{16, 25, 23, -133};
constexpr BlockRule kHopperFp8{32, 13, 13, -133};
constexpr BlockRule kBlackwellNarrow{32, 25, 23, -133};

// Subnormals keep the smallest normal exponent.
int StoredExponent(double x, const Format& format) {
  return std::max(ExponentOf(x), format.MinExponent());
}

float Block(const BlockRule& rule, const Format& operands, std::span<const float> a,
            std::span<const float> b, float c) {
  // Products of floats are exact in a double, and their sum cannot overflow it.
  double unrounded = c;
  int top = rule.exponent_floor;
  if (c != 0) top = std::max(top, StoredExponent(c, kFp32));
  for (size_t k = 0; k < a.size(); ++k) {
    unrounded += double{a[k]} * b[k];
    if (a[k] == 0 || b[k] == 0) continue;
    top = std::max(top, StoredExponent(a[k], operands) + StoredExponent(b[k], operands));
  }
  if (std::isnan(unrounded)) return kNan;
  if (std::isinf(unrounded)) return static_cast<float>(unrounded);

  const double to_quanta = Pow2(rule.kept_bits - top);
  auto quanta = static_cast<int64_t>(c * to_quanta);
  for (size_t k = 0; k < a.size(); ++k) {
    quanta += static_cast<int64_t>(double{a[k]} * b[k] * to_quanta);
  }
  const double sum = static_cast<double>(quanta) / to_quanta;
  if (std::fabs(sum) >= Pow2(128)) return sum > 0 ? INFINITY : -INFINITY;
  const double last_place = Pow2(StoredExponent(sum, kFp32) - rule.result_bits);
  // Through an integer, so that a sum chopped to zero is +0.
  const auto places = static_cast<int64_t>(sum / last_place);
  return static_cast<float>(static_cast<double>(places) * last_place);
}

// One mma.sync.m16n8k32: two fp16 blocks from zero, over alternate pairs, then an IEEE add.
float Fp8OnHalfUnit(std::span<const float> a, std::span<const float> b, float c) {
  float sum = 0;
  for (const size_t half : {0, 1}) {
    std::array<float, 16> left{};
    std::array<float, 16> right{};
    for (size_t k = 0; k < a.size(); ++k) {
      if (k / 2 % 2 != half) continue;
      left[k / 4 * 2 + k % 2] = a[k];
      right[k / 4 * 2 + k % 2] = b[k];
    }
    sum = Block(kHopperHalf, kFp16, left, right, sum);
  }
  return std::isnan(sum + c) ? kNan : sum + c;
}

template <typename Step>
float Chain(size_t length, std::span<const float> a, std::span<const float> b, float c,
            const Step& step) {
  for (size_t k = 0; k < a.size(); k += length) {
    const size_t count = std::min(length, a.size() - k);
    c = step(a.subspan(k, count), b.subspan(k, count), c);
  }
  return c;
}

}  // namespace

std::optional<BlockRule> BlockRuleOf(MatrixUnit unit, const Format& operands) {
  using enum MatrixUnit;
  if (operands.Bits() == 16) {
    if (unit == kAmpere || unit == kAda) return kAmpereHalf;
    if (unit == kHopperMma || unit == kHopperWgmma || unit == kBlackwell) return kHopperHalf;
  }
  if (operands.Bits() == 8 && unit == kAda) return kAdaFp8;
  if (operands.Bits() == 8 && unit == kHopperWgmma) return kHopperFp8;
  if (operands.Bits() <= 8 && unit == kBlackwell) return kBlackwellNarrow;
  return std::nullopt;
}

float Dot(MatrixUnit unit, const Format& operands, std::span<const float> a,
          std::span<const float> b, float c) {
  if (const std::optional<BlockRule> rule = BlockRuleOf(unit, operands)) {
    return Chain(rule->length, a, b, c, [&](auto left, auto right, float sum) {
      return Block(*rule, operands, left, right, sum);
    });
  }
  if (unit == MatrixUnit::kHopperMma && operands.Bits() == 8) {
    return Chain(32, a, b, c, Fp8OnHalfUnit);
  }
  if (unit != MatrixUnit::kIeee) {
    Refuse("there is no model of the matrix unit '{}' with {} operands", Name(unit), operands.name);
  }
  for (size_t k = 0; k < a.size(); ++k) c = std::fma(a[k], b[k], c);
  return c;
}

}  // namespace lastbit
