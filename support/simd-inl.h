// Vector operations that give the same bits on every target. Compiled once for each.
#if defined(LASTBIT_SUPPORT_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LASTBIT_SUPPORT_SIMD_INL_H
#undef LASTBIT_SUPPORT_SIMD_INL_H
#else
#define LASTBIT_SUPPORT_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cmath>

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// a * b + c, rounded once. Highway's MulAdd rounds twice where the processor has no FMA.
template <class D, class V>
HWY_INLINE V Fma([[maybe_unused]] D d, V a, V b, V c) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_ARCH_ARM_A64
  return hn::MulAdd(a, b, c);
#else
  constexpr size_t kLanes = hn::MaxLanes(D());
  hn::TFromD<D> x[kLanes], y[kLanes], z[kLanes];
  hn::StoreU(a, d, x);
  hn::StoreU(b, d, y);
  hn::StoreU(c, d, z);
  for (size_t i = 0; i < kLanes; ++i) z[i] = std::fma(x[i], y[i], z[i]);
  return hn::LoadU(d, z);
#endif
}

// Floats to int32, toward zero. Lanes out of range are unspecified, which saves the three
// instructions that Highway's ConvertTo spends on saturating them.
template <class V>
HWY_INLINE auto TruncateInRange(V v) {
  using Result = hn::Vec<hn::RebindToSigned<hn::DFromV<V>>>;
#if HWY_TARGET == HWY_AVX3
  return Result{_mm512_cvttps_epi32(v.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Result{_mm256_cvttps_epi32(v.raw)};
#else
  // Highway's portable code would cast NaN to an integer, which is undefined.
  return hn::ConvertTo(hn::DFromV<Result>(), hn::IfThenElseZero(hn::Eq(v, v), v));
#endif
}

// Int32 to floats, toward zero. Magnitudes must be under 2^31 - 2^7.
template <class V>
HWY_INLINE auto ConvertTowardZero(V v) {
  const hn::RebindToFloat<hn::DFromV<V>> d;
#if HWY_TARGET == HWY_AVX3
  return hn::Vec<decltype(d)>{
      _mm512_cvt_roundepi32_ps(v.raw, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC)};
#else
  const hn::DFromV<V> di;
  const auto nearest = hn::ConvertTo(d, v);
  const auto rounded_away = hn::Gt(hn::Abs(TruncateInRange(nearest)), hn::Abs(v));
  return hn::BitCast(d, hn::Add(hn::BitCast(di, nearest), hn::VecFromMask(di, rounded_away)));
#endif
}

// Calls `body(tag, i)` over `count` elements: whole vectors of T, then single lanes.
template <typename T, class Body>
HWY_INLINE void ForLanes(size_t count, const Body& body) {
  const hn::ScalableTag<T> full;
  size_t i = 0;
  for (; i + hn::Lanes(full) <= count; i += hn::Lanes(full)) body(full, i);
  for (; i < count; ++i) body(hn::CappedTag<T, 1>(), i);
}

}  // namespace lastbit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
