// The vector path of block_scaled.h.
#include <vector>

#include "numerics/block_scaled.h"
#include "support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "numerics/scaled_product.cc"
#include <hwy/foreach_target.h>

#include "numerics/wide_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE::wide {

ScaledOperand ColumnOf(const ScaledTileProduct& product, size_t column) {
  const size_t runs = product.depth / kScaleRun;
  return {product.right.elements.subspan(column * product.depth, product.depth),
          product.right.scales.subspan(column * runs, runs)};
}

float SlowScaledElement(const ScaledTileProduct& product, int column, int row, float sum) {
  const auto of_row = [row](std::span<const float> tile) {
    std::vector<float> values;
    for (size_t i = row; i < tile.size(); i += kTileRows) values.push_back(tile[i]);
    return values;
  };
  return ScaledDot(product.instruction, product.elements,
                   {of_row(product.left.elements), of_row(product.left.scales)},
                   ColumnOf(product, column), sum);
}

Vec ScaledBlock(const ScaledTileProduct& product, const ScaledRule& rule,
                const ScaledOperand& right, ptrdiff_t first, int row, Vec c) {
  Vec terms[32];
  int count = 0;
  Vec top = All(0);
  const ptrdiff_t end = std::min<ptrdiff_t>(first + rule.length, product.depth);
  for (ptrdiff_t k = first; k < end; k += rule.products_per_term) {
    Vec sum = All(0);
    Vec power = All(0);
    for (ptrdiff_t i = k; i < k + rule.products_per_term; ++i) {
      const Vec a = Load(&product.left.elements[i * kTileRows + row]);
      sum = hn::Add(sum, hn::Mul(a, All(right.elements[i])));
      power = hn::Max(power, hn::Mul(NonzeroPower(a, product.elements),
                                     All(NonzeroPower(right.elements[i], product.elements))));
    }
    // Of a run's products, it matters only whether any is nonzero.
    if (rule.products_per_term > 1) power = hn::IfThenZeroElse(hn::Eq(power, All(0)), All(1));
    const Vec scale_a = Load(&product.left.scales[k / kScaleRun * kTileRows + row]);
    const float scale_b = right.scales[k / kScaleRun];
    terms[count++] = hn::Mul(hn::Mul(sum, scale_a), All(scale_b));
    top = hn::Max(top, hn::Mul(hn::Mul(power, NonzeroPower(scale_a, rule.scales)),
                               All(NonzeroPower(scale_b, rule.scales))));
  }
  const Vec sum = AddBlock(
      {rule.length, rule.kept_bits, kFp32.fraction_bits, rule.exponent_floor}, count,
      [&](int k) HWY_ATTR { return terms[k]; }, top, c);
  // An overflow must last until Store sees it.
  return hn::IfThenElse(hn::Lt(hn::Abs(sum), All(Pow2(127))), sum, All(NAN));
}

void MultiplyScaled(const ScaledTileProduct& product, float* sums) {
  const ScaledRule rule = ScaledRuleOf(product.instruction);
  for (int column = 0; column < product.columns; ++column) {
    const ScaledOperand right = ColumnOf(product, column);
    for (int row = 0; row < kTileRows; row += kLanes, sums += kLanes) {
      Vec sum = Load(sums);
      for (int first = 0; first < product.depth; first += rule.length) {
        sum = ScaledBlock(product, rule, right, first, row, sum);
      }
      Store(sum, sums,
            [&](int lane) { return SlowScaledElement(product, column, row + lane, sums[lane]); });
    }
  }
}

}  // namespace lastbit::HWY_NAMESPACE::wide
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lastbit {

void MultiplyScaledTile(const ScaledTileProduct& product, float* sums) {
  LASTBIT_DISPATCH(wide::MultiplyScaled)(product, sums);
}

}  // namespace lastbit
#endif
