#include "numerics/array_math.h"

#include <array>

#include "numerics/special_function_tables.h"
#include "numerics/special_functions.h"
#include "support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "numerics/array_math.cc"
#include <hwy/foreach_target.h>

#include "support/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE {

void FmaLanes(const float* values, float factor, float* sums, size_t count) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(Fma(d, hn::LoadU(d, values + i), hn::Set(d, factor), hn::LoadU(d, sums + i)), d,
               sums + i);
  });
}

void ScaleLanes(float* values, float factor, size_t count) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::LoadU(d, values + i), hn::Set(d, factor)), d, values + i);
  });
}

void FlushLanes(float* values, size_t count) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, values + i);
    const auto subnormal = hn::Lt(hn::Abs(x), hn::Set(d, 0x1p-126F));
    hn::StoreU(hn::IfThenElse(subnormal, hn::And(x, hn::SignBit(d)), x), d, values + i);
  });
}

// The columns of the ex2 table, for gathering.
struct Ex2Table {
  std::array<int32_t, 64> constant;
  std::array<int32_t, 64> linear;
  std::array<int32_t, 64> quadratic;
};

constexpr Ex2Table kEx2Table = [] {
  Ex2Table table{};
  for (size_t i = 0; i < table.constant.size(); ++i) {
    table.constant[i] = static_cast<int32_t>(kEx2Segments[i].constant);
    table.linear[i] = static_cast<int32_t>(kEx2Segments[i].linear);
    table.quadratic[i] = static_cast<int32_t>(kEx2Segments[i].quadratic);
  }
  return table;
}();

// The steps of Ex2Ftz for -126 <= x < 128, in 32-bit lanes.
template <class D, class V>
HWY_INLINE V NormalEx2(D d, V x) {
  const hn::RebindToSigned<D> di;
  const auto all = [&](int32_t value) HWY_ATTR { return hn::Set(di, value); };
  const auto magnitude = hn::ConvertTo(di, hn::Mul(hn::Abs(x), hn::Set(d, 0x1p23F)));
  const auto is_whole = hn::Eq(hn::And(magnitude, all((1 << 23) - 1)), all(0));
  const auto fixed =
      hn::IfThenElse(hn::RebindMask(di, hn::Lt(x, hn::Zero(d))),
                     hn::IfThenElse(is_whole, hn::Neg(magnitude), hn::Not(magnitude)), magnitude);
  const auto segment = hn::And(hn::ShiftRight<17>(fixed), all(63));
  const auto offset = hn::And(fixed, all((1 << 17) - 1));
  auto square = all(0);
  auto partial = offset;
  for (int bit = 16; bit >= 2; --bit) {
    partial = bit == 16 ? hn::ShiftRight<2>(partial) : hn::ShiftRight<1>(partial);
    square = hn::Add(square, hn::IfThenElseZero(hn::TestBit(offset, all(1 << bit)), partial));
  }
  // The constant term stands 13 bits higher than the others. The linear one needs 33 bits, so the
  // lowest two bits of its offset are multiplied apart.
  const auto linear = hn::GatherIndex(di, kEx2Table.linear.data(), segment);
  const auto quadratic = hn::GatherIndex(di, kEx2Table.quadratic.data(), segment);
  const auto low = hn::Add(hn::Add(hn::Mul(linear, hn::And(offset, all(3))), all(kEx2Bias)),
                           hn::Mul(quadratic, hn::ShiftRight<1>(square)));
  const auto middle = hn::Add(hn::Mul(linear, hn::ShiftRight<2>(offset)), hn::ShiftRight<2>(low));
  const auto significand = hn::ShiftRight<2>(
      hn::Add(hn::GatherIndex(di, kEx2Table.constant.data(), segment), hn::ShiftRight<11>(middle)));
  const auto power = hn::ShiftLeft<23>(hn::Add(hn::ShiftRight<23>(fixed), all(127)));
  return hn::Mul(hn::Mul(hn::ConvertTo(d, significand), hn::Set(d, 0x1p-23F)),
                 hn::BitCast(d, power));
}

void Ex2Lanes(float* values, size_t count, bool keep_subnormals) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, values + i);
    const auto normal = hn::And(hn::Gt(x, hn::Set(d, -126)), hn::Lt(x, hn::Set(d, 128)));
    const auto vanishes = hn::Lt(x, hn::Set(d, keep_subnormals ? -152 : -127));
    if (HWY_LIKELY(hn::AllTrue(d, hn::Or(normal, vanishes)))) {
      const auto result = NormalEx2(d, hn::IfThenElseZero(normal, x));
      return hn::StoreU(hn::IfThenElseZero(normal, result), d, values + i);
    }
    for (size_t k = i; k < i + hn::Lanes(d); ++k) {
      values[k] = keep_subnormals ? Ex2(values[k]) : Ex2Ftz(values[k]);
    }
  });
}

}  // namespace lastbit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lastbit {

void FmaArray(std::span<const float> values, float factor, std::span<float> sums) {
  LASTBIT_DISPATCH(FmaLanes)(values.data(), factor, sums.data(), sums.size());
}

void ScaleArray(std::span<float> values, float factor) {
  LASTBIT_DISPATCH(ScaleLanes)(values.data(), factor, values.size());
}

void FlushArray(std::span<float> values) {
  LASTBIT_DISPATCH(FlushLanes)(values.data(), values.size());
}

void Ex2Array(std::span<float> values, bool keep_subnormals) {
  LASTBIT_DISPATCH(Ex2Lanes)(values.data(), values.size(), keep_subnormals);
}

}  // namespace lastbit
#endif
