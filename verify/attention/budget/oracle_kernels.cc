#include "verify/attention/budget/oracle_kernels.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numbers>

#include "support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "verify/attention/budget/oracle_kernels.cc"
#include <hwy/foreach_target.h>

#include "support/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE {

// kVectors by kColumns sums stay in registers for the whole depth.
template <int kVectors, int kColumns, typename T>
HWY_INLINE void MultiplyPatch(const LaneProduct shape, const T* left, const T* right, T* sums) {
  const hn::CappedTag<T, 16> d;
  const ptrdiff_t lanes = shape.lanes;
  constexpr ptrdiff_t kStep = hn::MaxLanes(decltype(d)());
  hn::Vec<decltype(d)> patch[kColumns][kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kColumns * kVectors; ++i) {
    patch[i / kVectors][i % kVectors] =
        hn::LoadU(d, sums + i / kVectors * lanes + i % kVectors * kStep);
  }
  for (int k = 0; k < shape.depth; ++k, left += lanes, right += shape.depth_stride) {
#pragma GCC unroll 16
    for (int i = 0; i < kColumns * kVectors; ++i) {
      auto& sum = patch[i / kVectors][i % kVectors];
      sum = Fma(d, hn::LoadU(d, left + i % kVectors * kStep),
                hn::Set(d, right[i / kVectors * shape.column_stride]), sum);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kColumns * kVectors; ++i) {
    hn::StoreU(patch[i / kVectors][i % kVectors], d,
               sums + i / kVectors * lanes + i % kVectors * kStep);
  }
}

template <int kVectors, typename T>
HWY_NOINLINE void MultiplyColumns(const LaneProduct shape, const T* left, const T* right, T* sums) {
  constexpr int kColumns = HWY_TARGET == HWY_AVX3 ? 8 : 4;
  constexpr int kStep = kVectors * hn::MaxLanes(hn::CappedTag<T, 16>());
  for (ptrdiff_t column = 0; column < shape.columns;) {
    const bool whole = column + kColumns <= shape.columns;
    const T* from = right + column * shape.column_stride;
    for (int lane = 0; lane < shape.lanes; lane += kStep) {
      T* to = sums + column * shape.lanes + lane;
      if (whole) {
        MultiplyPatch<kVectors, kColumns>(shape, left + lane, from, to);
      } else {
        MultiplyPatch<kVectors, 1>(shape, left + lane, from, to);
      }
    }
    column += whole ? kColumns : 1;
  }
}

void MultiplyDoubles(const LaneProduct& shape, const double* left, const double* right,
                     double* sums) {
  MultiplyColumns<2>(shape, left, right, sums);
}

void MultiplyFloats(const LaneProduct& shape, const float* left, const float* right, float* sums) {
  if (shape.lanes % (2 * hn::MaxLanes(hn::CappedTag<float, 16>())) == 0) {
    MultiplyColumns<2>(shape, left, right, sums);
  } else {
    MultiplyColumns<1>(shape, left, right, sums);
  }
}

// NaN becomes infinity.
float MagnitudeOf(int32_t bits) {
  return std::bit_cast<float>(std::min(bits, std::bit_cast<int32_t>(INFINITY)));
}

// Returns the bits of the magnitudes: as integers, NaN ranks above infinity.
template <class D>
HWY_INLINE auto WidenLanes(D d, float* values, const float* scales, size_t i, double* exact) {
  const hn::Rebind<float, D> narrow;
  auto value = hn::LoadU(narrow, values + i);
  auto wide = hn::PromoteTo(d, value);
  if (scales != nullptr) {
    const auto scale = hn::LoadU(narrow, scales + i);
    wide = hn::Mul(wide, hn::PromoteTo(d, scale));
    value = hn::Mul(value, scale);
  }
  hn::StoreU(wide, d, exact + i);
  hn::StoreU(hn::Abs(value), narrow, values + i);
  return hn::BitCast(hn::Rebind<int32_t, D>(), hn::Abs(value));
}

float WidenValues(float* values, const float* scales, size_t count, double* exact) {
  const hn::ScalableTag<double> d;
  const hn::Rebind<int32_t, decltype(d)> di;
  auto largest = hn::Zero(di);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    largest = hn::Max(largest, WidenLanes(d, values, scales, i, exact));
  }
  int32_t bits = hn::GetLane(hn::MaxOfLanes(di, largest));
  for (; i < count; ++i) {
    bits = std::max(bits,
                    hn::GetLane(WidenLanes(hn::CappedTag<double, 1>(), values, scales, i, exact)));
  }
  return MagnitudeOf(bits);
}

float WidenCodes(const std::byte* codes, float* magnitudes, size_t count, double* exact) {
  const hn::CappedTag<float, 16> d;
  const hn::RebindToSigned<decltype(d)> di;
  const hn::Rebind<uint16_t, decltype(d)> stored;
  const hn::CappedTag<double, 8> wide;
  const hn::Rebind<float, decltype(wide)> half;
  constexpr size_t kLanes = hn::MaxLanes(decltype(d)());
  auto largest = hn::Zero(di);
  for (size_t i = 0; i < count; i += kLanes) {
    uint16_t aligned[kLanes];
    std::memcpy(aligned, codes + 2 * i, sizeof aligned);
    const auto value =
        hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(di, hn::LoadU(stored, aligned))));
    float values[kLanes];
    hn::StoreU(value, d, values);
    for (size_t lane = 0; lane < kLanes; lane += hn::Lanes(wide)) {
      hn::StoreU(hn::PromoteTo(wide, hn::LoadU(half, values + lane)), wide, exact + i + lane);
    }
    hn::StoreU(hn::Abs(value), d, magnitudes + i);
    largest = hn::Max(largest, hn::BitCast(di, hn::Abs(value)));
  }
  return MagnitudeOf(hn::GetLane(hn::MaxOfLanes(di, largest)));
}

void SquareValues(float* values, size_t count) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const auto value = hn::LoadU(d, values + i);
    hn::StoreU(hn::Mul(value, value), d, values + i);
  });
}

// Highway's own Exp rounds differently on targets without FMA.
void Exp(double* values, size_t count) {
  constexpr double kLn2Low = 0x1.abc9e3b39803fp-56;  // ln 2 less its nearest double.
  constexpr double kRounder = 0x1.8p52 + 1023;       // Leaves n + 1023 in a sum's low bits.
  constexpr int kDegree = 13;                        // (ln 2 / 2)^14 / 14! < 2^-57.
  constexpr double kFactorial = 6227020800;
  ForLanes<double>(count, [&](auto d, size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, values + i);
    const auto shifted = Fma(d, x, hn::Set(d, std::numbers::log2e), hn::Set(d, kRounder));
    const auto n = hn::Sub(shifted, hn::Set(d, kRounder));
    const auto rest = Fma(d, n, hn::Set(d, -kLn2Low), Fma(d, n, hn::Set(d, -std::numbers::ln2), x));
    double factorial = kFactorial;
    auto series = hn::Set(d, 1 / factorial);
#pragma GCC unroll 16
    for (int power = kDegree; power > 0; --power) {
      factorial /= power;
      series = Fma(d, series, rest, hn::Set(d, 1 / factorial));
    }
    const hn::RebindToUnsigned<decltype(d)> du;
    const auto power_of_two = hn::BitCast(d, hn::ShiftLeft<52>(hn::BitCast(du, shifted)));
    hn::StoreU(hn::IfThenElseZero(hn::Ge(x, hn::Set(d, -700.0)), hn::Mul(series, power_of_two)), d,
               values + i);
  });
}

}  // namespace lastbit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lastbit {

void MultiplyAdd(const LaneProduct& shape, const double* left, const double* right, double* sums) {
  LASTBIT_DISPATCH(MultiplyDoubles)(shape, left, right, sums);
}

void MultiplyAdd(const LaneProduct& shape, const float* left, const float* right, float* sums) {
  LASTBIT_DISPATCH(MultiplyFloats)(shape, left, right, sums);
}

float Widen(std::span<float> values, const float* scales, double* exact) {
  return LASTBIT_DISPATCH(WidenValues)(values.data(), scales, values.size(), exact);
}

float WidenBf16(const std::byte* codes, std::span<float> magnitudes, double* exact) {
  return LASTBIT_DISPATCH(WidenCodes)(codes, magnitudes.data(), magnitudes.size(), exact);
}

void Square(std::span<float> values) {
  LASTBIT_DISPATCH(SquareValues)(values.data(), values.size());
}

void ExpInPlace(std::span<double> values) { LASTBIT_DISPATCH(Exp)(values.data(), values.size()); }

}  // namespace lastbit
#endif
