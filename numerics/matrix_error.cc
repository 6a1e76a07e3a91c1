#include "numerics/matrix_error.h"

namespace lastbit {
namespace {

constexpr double kU = kFp32.UnitRoundoff();

// Each product and c lose under 2^-kept_bits, and the sum under 2^-result_bits.
AccumulationError ErrorOf(const BlockRule& rule) {
  const double chop = Pow2(-rule.kept_bits);
  return {rule.length, chop, chop + Pow2(-rule.result_bits), false};
}

}  // namespace

AccumulationError AccumulationErrorOf(MatrixUnit unit, const Format& operands) {
  if (unit == MatrixUnit::kIeee || operands == kFp32) return {1, kU, 0, false};
  if (unit == MatrixUnit::kCdna2) return {4, kU, 0, operands.Bits() == 16};
  if (unit == MatrixUnit::kCdna3) {
    // c is cut to 24 bits, the product sum to 32 and the total to 31, and the total is rounded.
    // With fp8, the even and the odd products' sums are also cut to 24 bits each.
    constexpr double kPerBlock = kU + Pow2(-32) + Pow2(-31) + kU;
    if (operands.Bits() == 16) return {8, kU, kPerBlock, false};
    return {16, kU, kPerBlock + 2 * kU, false};
  }
  if (const std::optional<BlockRule> rule = BlockRuleOf(unit, operands)) return ErrorOf(*rule);
  AccumulationError widened = ErrorOf(BlockRuleOf(unit, kFp16).value());
  // Here c joins by an IEEE add, once for every two blocks.
  if (unit == MatrixUnit::kHopperMma) widened.per_block += kU;
  return widened;
}

}  // namespace lastbit
