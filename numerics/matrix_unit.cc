#include "numerics/matrix_unit.h"

#include <array>
#include <cmath>

#include "numerics/cdna_units.h"

namespace lastbit {
namespace {

constexpr BlockRule kAmpereHalf{8, 24, 23, -132};
constexpr BlockRule kAdaFp8{16, 13, 13, -132};
constexpr BlockRule kHopperHalf{16, 25, 23, -133};
constexpr BlockRule kHopperHalfK8{8, 25, 23, -133};
constexpr BlockRule kHopperFp8{32, 13, 13, -133};
constexpr BlockRule kBlackwellNarrow{32, 25, 23, -133};

float Block(const BlockRule& rule, const Format& operands, std::span<const float> a,
            std::span<const float> b, float c) {
  std::array<BlockTerm, kBlackwellNarrow.length> terms;
  for (size_t k = 0; k < a.size(); ++k) {
    terms[k] = {double{a[k]} * b[k], std::nullopt};
    if (a[k] == 0 || b[k] == 0) continue;
    terms[k].exponent = operands.StoredExponent(a[k]) + operands.StoredExponent(b[k]);
  }
  return AddBlock(rule, std::span(terms).first(a.size()), c);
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
  return std::isnan(sum + c) ? kGpuNan : sum + c;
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
    if (unit == kHopperMmaK8) return kHopperHalfK8;
  }
  if (operands.Bits() == 8 && unit == kAda) return kAdaFp8;
  if (operands.Bits() == 8 && unit == kHopperWgmma) return kHopperFp8;
  if (operands.Bits() <= 8 && unit == kBlackwell) return kBlackwellNarrow;
  return std::nullopt;
}

float AddBlock(const BlockRule& rule, std::span<const BlockTerm> terms, float c) {
  // The terms are exact in a double, and their sum cannot overflow it.
  double unrounded = c;
  int top = rule.exponent_floor;
  if (c != 0) top = std::max(top, kFp32.StoredExponent(c));
  for (const BlockTerm& term : terms) {
    unrounded += term.value;
    top = std::max(top, term.exponent.value_or(top));
  }
  if (std::isnan(unrounded)) return kGpuNan;
  if (std::isinf(unrounded)) return static_cast<float>(unrounded);

  const double to_quanta = Pow2(rule.kept_bits - top);
  auto quanta = static_cast<int64_t>(c * to_quanta);
  for (const BlockTerm& term : terms) quanta += static_cast<int64_t>(term.value * to_quanta);
  const double sum = static_cast<double>(quanta) / to_quanta;
  if (std::fabs(sum) >= Pow2(128)) return sum > 0 ? INFINITY : -INFINITY;
  const double last_place = Pow2(kFp32.StoredExponent(sum) - rule.result_bits);
  // Through an integer, so that a sum chopped to zero is +0.
  const auto places = static_cast<int64_t>(sum / last_place);
  return static_cast<float>(static_cast<double>(places) * last_place);
}

bool HasInstruction(MatrixUnit unit, const Format& operands) {
  using enum MatrixUnit;
  if (unit == kIeee || operands.Bits() == 16 || BlockRuleOf(unit, operands)) return true;
  return operands.Bits() == 8 && (unit == kHopperMma || unit == kCdna3);
}

int InstructionLength(MatrixUnit unit, const Format& operands) {
  if (!HasInstruction(unit, operands)) {
    Refuse("there is no model of the matrix unit '{}' with {} operands", Name(unit), operands.name);
  }
  if (const std::optional<BlockRule> rule = BlockRuleOf(unit, operands)) return rule->length;
  if (unit == MatrixUnit::kCdna2) return kCdna2BlockLength;
  if (unit == MatrixUnit::kCdna3) return Cdna3BlockLength(operands);
  return unit == MatrixUnit::kIeee ? 1 : 2 * kHopperHalf.length;
}

float Dot(MatrixUnit unit, const Format& operands, std::span<const float> a,
          std::span<const float> b, float c) {
  const std::optional<BlockRule> rule = BlockRuleOf(unit, operands);
  return Chain(InstructionLength(unit, operands), a, b, c, [&](auto left, auto right, float sum) {
    if (rule) return Block(*rule, operands, left, right, sum);
    if (unit == MatrixUnit::kCdna2) return Cdna2Block(operands, left, right, sum);
    if (unit == MatrixUnit::kCdna3) return Cdna3Block(operands, left, right, sum);
    if (unit == MatrixUnit::kHopperMma) return Fp8OnHalfUnit(left, right, sum);
    return std::fma(left[0], right[0], sum);
  });
}

}  // namespace lastbit
