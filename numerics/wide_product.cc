#include "numerics/wide_product.h"

#include <array>

#include "numerics/cdna_units.h"
#include "support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "numerics/wide_product.cc"
#include <hwy/foreach_target.h>

#include "numerics/wide_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE::wide {

constexpr int kLongestBlock = 32;

// The operands of one block, for one vector of rows and one column, with their powers.
struct Block {
  Vec a[kLongestBlock];
  Vec a_powers[kLongestBlock];
  float b[kLongestBlock];
  double b_powers[kLongestBlock];

  HWY_INLINE Vec Product(int k) const { return hn::Mul(a[k], All(b[k])); }

  // The largest power among the products at `position(0)` to `position(count - 1)`.
  template <class Position>
  HWY_INLINE Vec Top(int count, const Position& position) const {
    Vec top = All(0);
    for (int i = 0; i < count; ++i) {
      top = hn::Max(top, hn::Mul(a_powers[position(i)], All(b_powers[position(i)])));
    }
    return top;
  }
};

// Calls `step(block, c)` for every block of `length` products. Exponents are those of `stored`.
template <class Step>
HWY_INLINE void ForEachBlock(const TileProduct& product, int length, const Format& stored,
                             float* sums, const Step& step) {
  Block block;
  for (ptrdiff_t first = 0; first < product.depth; first += length) {
    const int count = std::min<int>(length, product.depth - first);
    for (int row = 0; row < kTileRows; row += kLanes) {
      const float* left = product.left + first * kTileRows + row;
      for (ptrdiff_t k = 0; k < length; ++k) {
        block.a[k] = k < count ? Load(left + k * kTileRows) : All(0);
        block.a_powers[k] = NonzeroPower(block.a[k], stored);
        block.b[k] = 0;
        block.b_powers[k] = 0;
      }
      for (ptrdiff_t column = 0; column < product.columns; ++column) {
        const float* right =
            product.right + column * product.column_stride + first * product.depth_stride;
        for (ptrdiff_t k = 0; k < count; ++k) {
          block.b[k] = right[k * product.depth_stride];
          block.b_powers[k] = NonzeroPower(block.b[k], stored);
        }
        float* c = sums + column * kTileRows + row;
        Store(step(block, Load(c)), c, [&](int lane) {
          std::array<float, kLongestBlock> a{};
          for (ptrdiff_t k = 0; k < count; ++k) a[k] = left[k * kTileRows + lane];
          return Dot(product.unit, product.operands, std::span(a).first(count),
                     std::span<const float>(block.b, count), c[lane]);
        });
      }
    }
  }
}

template <class Position>
HWY_INLINE Vec NvidiaBlock(const BlockRule& rule, const Block& block, const Position& position,
                           Vec c) {
  const auto term = [&](int i) HWY_ATTR { return block.Product(position(i)); };
  return AddBlock(rule, rule.length, term, block.Top(rule.length, position), c);
}

HWY_INLINE Vec Fp8OnHalfUnit(const BlockRule& rule, const Block& block, Vec c) {
  Vec sum = All(0);
  for (const int pair : {0, 2}) {
    sum = NvidiaBlock(
        rule, block, [pair](int i) { return i / 2 * 4 + pair + i % 2; }, sum);
  }
  // Rounding a sum of two floats to fp64 first never changes how it rounds to fp32.
  return hn::Add(sum, c);
}

struct ProductSum {
  Vec value;
  Vec power;
};

HWY_INLINE ProductSum Cdna3Products(const Block& block, int first, int stride) {
  constexpr int kCount = 8;
  const auto position = [=](int i) { return first + i * stride; };
  const Vec top = hn::Max(block.Top(kCount, position), All(Pow2(-400)));
  const Grid grid = GridBelow(top, kCdna3TermBits);
  Vec steps = All(0);
  for (int i = 0; i < kCount; ++i) steps = hn::Add(steps, grid.Steps(block.Product(position(i))));
  return {hn::Mul(steps, grid.step), top};
}

HWY_INLINE Vec Cdna3(bool fp8, const Block& block, Vec c) {
  ProductSum products = Cdna3Products(block, 0, fp8 ? 2 : 1);
  if (fp8) {
    const ProductSum odd = Cdna3Products(block, 1, 2);
    products.power = hn::Max(products.power, odd.power);
    const Grid grid = GridBelow(products.power, kCdna3TermBits);
    products.value = hn::Add(grid.Down(products.value), grid.Down(odd.value));
  }
  const Vec top = hn::Max(products.power, Power(c, kFp32));
  if (fp8) {
    c = hn::IfThenZeroElse(hn::Lt(Power(c, kFp32), hn::Mul(top, All(Pow2(-kCdna3TermBits - 1)))),
                           c);
  }
  const Vec sum = hn::Add(GridBelow(top, kCdna3ProductSumBits).Down(products.value),
                          GridBelow(top, kCdna3TermBits).Down(c));
  const Vec total = hn::Add(GridBelow(Power(sum, kFp32), kCdna3TotalBits).Down(sum), All(0));
  // From here up a product may overflow, which the slow model handles.
  return hn::IfThenElse(hn::Lt(top, All(Pow2(126))), total, All(NAN));
}

// CDNA2 has no wide sum, so it runs in fp32 lanes.
void MultiplyCdna2(const TileProduct& product, float* sums) {
  const hn::CappedTag<float, kTileRows> d;
  using Floats = hn::Vec<decltype(d)>;
  const auto smallest = static_cast<float>(product.operands.MinNormal());
  const auto normal = [&](Floats x, float least) HWY_ATTR {
    return hn::IfThenZeroElse(hn::Lt(hn::Abs(x), hn::Set(d, least)), x);
  };
  const auto flushed = [&](Floats x) HWY_ATTR { return hn::CopySign(normal(x, 0x1p-126F), x); };
  for (ptrdiff_t first = 0; first < product.depth; first += kCdna2BlockLength) {
    const int count = std::min<int>(kCdna2BlockLength, product.depth - first);
    for (size_t row = 0; row < kTileRows; row += hn::Lanes(d)) {
      Floats a[kCdna2BlockLength];
      for (int k = 0; k < kCdna2BlockLength; ++k) {
        a[k] = k < count
                   ? normal(hn::LoadU(d, product.left + (first + k) * kTileRows + row), smallest)
                   : hn::Zero(d);
      }
      for (ptrdiff_t column = 0; column < product.columns; ++column) {
        const float* right = product.right + column * product.column_stride;
        const auto term = [&](int k) HWY_ATTR {
          const float b = k < count ? right[(first + k) * product.depth_stride] : 0;
          return flushed(hn::Mul(a[k], hn::Set(d, std::fabs(b) < smallest ? 0 : b)));
        };
        const Floats products = flushed(
            hn::Add(flushed(hn::Add(term(0), term(1))), flushed(hn::Add(term(2), term(3)))));
        float* c = sums + column * kTileRows + row;
        const Floats sum = flushed(hn::Add(normal(hn::LoadU(d, c), 0x1p-126F), products));
        hn::StoreU(hn::IfThenElse(hn::Eq(sum, sum), sum, hn::Set(d, kGpuNan)), d, c);
      }
    }
  }
}

void MultiplyWidely(const TileProduct& product, float* sums) {
  const int length = InstructionLength(product.unit, product.operands);
  if (product.unit == MatrixUnit::kCdna2) return MultiplyCdna2(product, sums);
  if (product.unit == MatrixUnit::kCdna3) {
    const bool fp8 = product.operands.Bits() == 8;
    return ForEachBlock(product, length, product.operands, sums,
                        [&](const Block& block, Vec c) HWY_ATTR { return Cdna3(fp8, block, c); });
  }
  if (const std::optional<BlockRule> rule = BlockRuleOf(product.unit, product.operands)) {
    return ForEachBlock(product, length, product.operands, sums,
                        [&](const Block& block, Vec c) HWY_ATTR {
                          return NvidiaBlock(
                              *rule, block, [](int k) { return k; }, c);
                        });
  }
  const BlockRule half = BlockRuleOf(product.unit, kFp16).value();
  ForEachBlock(product, length, kFp16, sums,
               [&](const Block& block, Vec c) HWY_ATTR { return Fp8OnHalfUnit(half, block, c); });
}

}  // namespace lastbit::HWY_NAMESPACE::wide
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lastbit {

void MultiplyTileWidely(const TileProduct& product, float* sums) {
  LASTBIT_DISPATCH(wide::MultiplyWidely)(product, sums);
}

}  // namespace lastbit
#endif
