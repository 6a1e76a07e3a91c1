#include "numerics/block_scaled.h"

#include <cmath>
#include <vector>

#include "numerics/matrix_unit.h"

namespace lastbit {

ScaledRule ScaledRuleOf(ScaledInstruction instruction) {
  if (instruction == ScaledInstruction::kMxf8f6f4) return {32, 1, 25, -133, kE8m0};
  return {64, kScaleRun, 35, -139, instruction == ScaledInstruction::kMxf4 ? kE8m0 : kE4m3};
}

float ScaledDot(ScaledInstruction instruction, const Format& elements, const ScaledOperand& a,
                const ScaledOperand& b, float c) {
  const ScaledRule rule = ScaledRuleOf(instruction);
  const size_t depth = a.elements.size();
  for (size_t first = 0; first < depth; first += rule.length) {
    std::vector<BlockTerm> terms;
    for (size_t k = first; k < std::min(first + rule.length, depth); k += rule.products_per_term) {
      const float scale_a = a.scales[k / kScaleRun];
      const float scale_b = b.scales[k / kScaleRun];
      double sum = 0;
      bool any_product = false;
      for (size_t i = k; i < k + rule.products_per_term; ++i) {
        sum += double{a.elements[i]} * b.elements[i];
        any_product |= a.elements[i] != 0 && b.elements[i] != 0;
      }
      BlockTerm& term = terms.emplace_back(BlockTerm{sum * scale_a * scale_b, std::nullopt});
      if (!any_product || scale_a == 0 || scale_b == 0) continue;
      // The size of a run's sum plays no part in its exponent, even if it cancels to zero.
      const int unscaled = rule.products_per_term > 1 ? 0
                                                      : elements.StoredExponent(a.elements[k]) +
                                                            elements.StoredExponent(b.elements[k]);
      term.exponent =
          unscaled + rule.scales.StoredExponent(scale_a) + rule.scales.StoredExponent(scale_b);
    }
    c = AddBlock({rule.length, rule.kept_bits, kFp32.fraction_bits, rule.exponent_floor}, terms, c);
  }
  return c;
}

}  // namespace lastbit
