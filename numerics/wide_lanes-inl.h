// The steps of a matrix unit in fp64 lanes, where every one of them is exact. An exponent e is
// carried as the number 2^e, so that adding exponents is a product and comparing them a maximum.
#if defined(LASTBIT_NUMERICS_WIDE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LASTBIT_NUMERICS_WIDE_LANES_INL_H
#undef LASTBIT_NUMERICS_WIDE_LANES_INL_H
#else
#define LASTBIT_NUMERICS_WIDE_LANES_INL_H
#endif

#include "numerics/format.h"
#include "numerics/tile_product.h"
#include "support/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE::wide {

using Doubles = hn::CappedTag<double, kTileRows>;
using Narrow = hn::Rebind<float, Doubles>;
using Vec = hn::Vec<Doubles>;
constexpr int kLanes = hn::MaxLanes(Doubles());

HWY_INLINE Vec All(double x) { return hn::Set(Doubles(), x); }
HWY_INLINE Vec Load(const float* rows) {
  return hn::PromoteTo(Doubles(), hn::LoadU(Narrow(), rows));
}

// 2 to the stored exponent. Zero counts as subnormal.
HWY_INLINE Vec Power(Vec x, const Format& format) {
  return hn::Max(hn::And(x, All(INFINITY)), All(format.MinNormal()));
}

// The same, but 0 for zero, which has no say in a block's exponent.
HWY_INLINE Vec NonzeroPower(Vec x, const Format& format) {
  return hn::IfThenZeroElse(hn::Eq(x, All(0)), Power(x, format));
}
HWY_INLINE double NonzeroPower(float x, const Format& format) {
  return x == 0 ? 0 : Pow2(format.StoredExponent(x));
}

HWY_INLINE Vec Inverse(Vec power) {
  const hn::RebindToUnsigned<Doubles> du;
  return hn::BitCast(Doubles(),
                     hn::Sub(hn::Set(du, uint64_t{2 * 1023} << 52), hn::BitCast(du, power)));
}

// Multiples of power * 2^-bits.
struct Grid {
  Vec step;
  Vec inverse;

  HWY_INLINE Vec Steps(Vec x) const { return hn::Trunc(hn::Mul(x, inverse)); }
  HWY_INLINE Vec Chop(Vec x) const { return hn::Mul(Steps(x), step); }
  HWY_INLINE Vec Down(Vec x) const { return hn::Mul(hn::Floor(hn::Mul(x, inverse)), step); }
};
HWY_INLINE Grid GridBelow(Vec power, int bits) {
  const Vec step = hn::Mul(power, All(Pow2(-bits)));
  return {step, Inverse(step)};
}

// AddBlock of matrix_unit.h. `top` is the largest power among the terms.
template <class Term>
HWY_INLINE Vec AddBlock(const BlockRule& rule, int count, const Term& term, Vec top, Vec c) {
  const Grid grid =
      GridBelow(hn::Max(hn::Max(top, NonzeroPower(c, kFp32)), All(Pow2(rule.exponent_floor))),
                rule.kept_bits);
  Vec steps = grid.Steps(c);
  for (int k = 0; k < count; ++k) steps = hn::Add(steps, grid.Steps(term(k)));
  const Vec sum = hn::Mul(steps, grid.step);
  return hn::Add(GridBelow(Power(sum, kFp32), rule.result_bits).Chop(sum), All(0));
}

// Rounds to fp32 and stores. Lanes that met an overflow, an infinity or a NaN get `slow(lane)`,
// which may read what they held before.
template <class Slow>
HWY_INLINE void Store(Vec result, float* sums, const Slow& slow) {
  const auto ordinary = hn::Lt(hn::Abs(result), All(Pow2(127)));
  if (HWY_LIKELY(hn::AllTrue(Doubles(), ordinary))) {
    return hn::StoreU(hn::DemoteTo(Narrow(), result), Narrow(), sums);
  }
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] = slow(lane);
}

}  // namespace lastbit::HWY_NAMESPACE::wide
HWY_AFTER_NAMESPACE();

#endif
