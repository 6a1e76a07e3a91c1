#include "numerics/convert.h"

#include <cmath>
#include <cstring>

#include "support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "numerics/convert.cc"
#include <hwy/foreach_target.h>

#include "support/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE {

constexpr int32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr int32_t kInfinityBits = 0x7F800000;

template <typename Code, class D>
HWY_INLINE auto LoadCodes(D, const std::byte* codes, size_t index) {
  const hn::Rebind<Code, D> narrow;
  Code aligned[hn::MaxLanes(D())];
  std::memcpy(aligned, codes + index * sizeof(Code), sizeof aligned);
  return hn::PromoteTo(hn::RebindToSigned<D>(), hn::LoadU(narrow, aligned));
}

void DecodeBf16(const std::byte* codes, float* values, size_t count) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(LoadCodes<uint16_t>(d, codes, i))), d, values + i);
  });
}

// For signed formats whose subnormals are normal floats.
template <typename Code>
void DecodeNarrow(const std::byte* codes, const Format format, float* values, size_t count) {
  const int32_t sign_bit = 1 << format.MagnitudeBits();
  const auto max_code = static_cast<int32_t>(format.MaxCode());
  const int32_t infinity = format.specials == Specials::kIeee ? max_code + 1 : -1;
  const int32_t lone_nan = format.specials == Specials::kNegativeZeroNan ? sign_bit : -1;
  const auto quantum = static_cast<float>(Pow2(format.MinExponent() - format.fraction_bits));
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> di;
    const auto code = LoadCodes<Code>(d, codes, i);
    const auto magnitude = hn::And(code, hn::Set(di, sign_bit - 1));
    const auto normal = hn::Add(hn::ShiftLeftSame(magnitude, 23 - format.fraction_bits),
                                hn::Set(di, (127 - format.bias) << 23));
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, quantum));
    auto bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 1 << format.fraction_bits)),
                               hn::BitCast(di, subnormal), normal);
    const auto nan =
        hn::Or(hn::Gt(magnitude, hn::Set(di, max_code)), hn::Eq(code, hn::Set(di, lone_nan)));
    bits = hn::IfThenElse(nan, hn::Set(di, kMagnitudeMask), bits);
    bits =
        hn::IfThenElse(hn::Eq(magnitude, hn::Set(di, infinity)), hn::Set(di, kInfinityBits), bits);
    const auto sign = hn::ShiftLeftSame(hn::Xor(code, magnitude), 31 - format.MagnitudeBits());
    hn::StoreU(hn::BitCast(d, hn::Or(bits, sign)), d, values + i);
  });
}

void DecodeBytes(const std::byte* codes, const Format& format, float* values, size_t count) {
  DecodeNarrow<uint8_t>(codes, format, values, count);
}

void DecodeHalves(const std::byte* codes, const Format& format, float* values, size_t count) {
  DecodeNarrow<uint16_t>(codes, format, values, count);
}

// For values within the format's finite range.
void RoundInRange(float* values, size_t count, const Format format) {
  const int dropped = 23 - format.fraction_bits;
  const auto min_normal = static_cast<float>(format.MinNormal());
  // Adding this leaves the subnormal quantum as the sum's last place.
  const auto aligner = static_cast<float>(Pow2(format.MinExponent() + dropped));
  const bool one_zero = format.specials == Specials::kNegativeZeroNan;
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> di;
    const auto value = hn::LoadU(d, values + i);
    const auto magnitude = hn::Abs(value);
    const auto bits = hn::BitCast(di, magnitude);
    const auto odd = hn::And(hn::ShiftRightSame(bits, dropped), hn::Set(di, 1));
    const auto carried = hn::Add(hn::Add(bits, odd), hn::Set(di, (1 << (dropped - 1)) - 1));
    const auto normal = hn::BitCast(d, hn::And(carried, hn::Set(di, -(1 << dropped))));
    const auto subnormal = hn::Sub(hn::Add(magnitude, hn::Set(d, aligner)), hn::Set(d, aligner));
    auto rounded = hn::CopySignToAbs(
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(d, min_normal)), subnormal, normal), value);
    if (one_zero) rounded = hn::Add(rounded, hn::Zero(d));
    hn::StoreU(rounded, d, values + i);
  });
}

// Compared as integers, NaN ranks above infinity.
int32_t LargestMagnitudeBits(const float* values, size_t count) {
  const hn::ScalableTag<float> d;
  const hn::RebindToSigned<decltype(d)> di;
  auto largest = hn::Zero(di);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    largest = hn::Max(largest, hn::BitCast(di, hn::Abs(hn::LoadU(d, values + i))));
  }
  int32_t bits = hn::GetLane(hn::MaxOfLanes(di, largest));
  for (; i < count; ++i) bits = std::max(bits, std::bit_cast<int32_t>(values[i]) & kMagnitudeMask);
  return std::min(bits, kInfinityBits);
}

}  // namespace lastbit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lastbit {
namespace {

void DecodeNibbles(const std::byte* codes, const Format& from, std::span<float> values) {
  std::array<std::byte, 512> unpacked;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (size_t first = 0; first < values.size(); first += unpacked.size()) {
    const size_t count = std::min(unpacked.size(), values.size() - first);
    for (size_t i = 0; i < (count + 1) / 2; ++i) {
      unpacked[2 * i] = codes[first / 2 + i] & std::byte{0xF};
      unpacked[2 * i + 1] = codes[first / 2 + i] >> 4;
    }
    LASTBIT_DISPATCH(DecodeBytes)(unpacked.data(), from, values.data() + first, count);
  }
}

}  // namespace

void DecodeArray(const std::byte* codes, const Format& from, std::span<float> values) {
  if (values.empty()) return;
  if (from == kBf16) {
    LASTBIT_DISPATCH(DecodeBf16)(codes, values.data(), values.size());
  } else if (from == kFp16) {
    LASTBIT_DISPATCH(DecodeHalves)(codes, from, values.data(), values.size());
  } else if (from == kFp32) {
    std::memcpy(values.data(), codes, values.size_bytes());
  } else if (from == kE2m1) {
    DecodeNibbles(codes, from, values);
  } else if (from == kE8m0) {
    for (size_t i = 0; i < values.size(); ++i) {
      // Apart from the first and the last, a code is a float's exponent field.
      const auto code = std::to_integer<uint32_t>(codes[i]);
      values[i] = code % 255 == 0 ? Decode(code, from) : std::bit_cast<float>(code << 23);
    }
  } else {
    LASTBIT_DISPATCH(DecodeBytes)(codes, from, values.data(), values.size());
  }
}

void RoundArray(std::span<float> values, const Format& to, Overflow overflow) {
  if (to != kFp32 && to != kE8m0 && LargestMagnitude(values) <= to.Max()) {
    LASTBIT_DISPATCH(RoundInRange)(values.data(), values.size(), to);
  } else {
    for (float& value : values) value = RoundTo(value, to, Rounding::kNearestEven, overflow);
  }
}

void RoundArray(std::span<float> values, const Format& to, Rounding mode, Overflow overflow) {
  if (to == kFp32 && overflow == Overflow::kNonFinite) return;
  if (mode == Rounding::kNearestEven) return RoundArray(values, to, overflow);
  if (to == kBf16 && LargestMagnitude(values) <= to.Max()) {
    const uint32_t half = mode == Rounding::kTiesAway ? 0x8000 : 0;
    for (float& value : values) {
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + half) & 0xFFFF0000);
    }
  } else {
    for (float& value : values) value = RoundTo(value, to, mode, overflow);
  }
}

std::byte* EncodeArray(std::span<const float> values, const Format& to, Overflow overflow,
                       std::byte* codes) {
  const size_t size = to.Bits() / 8;
  const auto rebias = static_cast<float>(Pow2(to.bias - kFp32.bias));
  const int dropped = kFp32.fraction_bits - to.fraction_bits;
  const int sign_at = to.MagnitudeBits();
  std::array<float, 512> buffer;
  std::array<uint32_t, 512> words;
  for (size_t first = 0; first < values.size(); first += buffer.size()) {
    const auto run = std::span(buffer).first(std::min(buffer.size(), values.size() - first));
    std::copy_n(&values[first], run.size(), run.begin());
    if (to != kE8m0 && LargestMagnitude(run) <= to.Max()) {
      // Once it is rounded and rebiased, a float's leading bits are its code, subnormals included.
      RoundArray(run, to, Rounding::kNearestEven, Overflow::kNonFinite);
      for (size_t i = 0; i < run.size(); ++i) {
        const auto bits = std::bit_cast<uint32_t>(run[i] * rebias);
        words[i] = (bits >> 31 << sign_at) | (bits << 1 >> 1 >> dropped);
      }
    } else {
      for (size_t i = 0; i < run.size(); ++i) {
        words[i] = Round(run[i], to, Rounding::kNearestEven, overflow);
      }
    }
    for (size_t byte = 0; byte < size; ++byte) {
      for (size_t i = 0; i < run.size(); ++i) {
        codes[i * size + byte] = static_cast<std::byte>(words[i] >> 8 * byte);
      }
    }
    codes += run.size() * size;
  }
  return codes;
}

float LargestMagnitude(std::span<const float> values) {
  return std::bit_cast<float>(LASTBIT_DISPATCH(LargestMagnitudeBits)(values.data(), values.size()));
}

}  // namespace lastbit
#endif
