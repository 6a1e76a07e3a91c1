// tests/python/test_casts.py holds nearest-even rounding to ml_dtypes. These cover the rest.
#include "numerics/format.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "numerics/convert.h"
#include "support/random.h"
#include "tests/helpers/data.h"

namespace lastbit {
namespace {

using enum Rounding;
using enum Overflow;

// The definition of each mode, between every two neighbouring numbers of every narrow format.
TEST(Round, ChoosesTheRightNeighbourInEveryMode) {
  for (const Format& format : kFormats) {
    if (format == kFp32 || format == kE8m0) continue;
    for (uint32_t code = 0; code < format.MaxCode(); ++code) {
      const double low = Decode(code, format);
      const double high = Decode(code + 1, format);
      const double middle = (low + high) / 2;
      const auto round = [&](double x, Rounding mode) {
        return Round(x, format, mode, kNonFinite);
      };
      ASSERT_EQ(round(middle, kNearestEven), code + code % 2) << format.name;
      ASSERT_EQ(round(middle, kTiesAway), code + 1) << format.name;
      ASSERT_EQ(round(std::nextafter(high, 0), kTowardZero), code) << format.name;
      for (const Rounding mode : {kNearestEven, kTiesAway}) {
        ASSERT_EQ(round(std::nextafter(middle, 0), mode), code) << format.name;
        ASSERT_EQ(round(std::nextafter(middle, INFINITY), mode), code + 1) << format.name;
      }
      ASSERT_EQ(RoundTo(-middle, format, kTiesAway, kNonFinite), -high) << format.name;
    }
  }
}

TEST(Round, MatchesTheHostForFp32) {
  Random random(1);
  for (int i = 0; i < 100000; ++i) {
    const double x = random.Bell() * Pow2(static_cast<int>(random.Between(-160, 130)));
    ASSERT_EQ(Round(x, kFp32, kNearestEven, kNonFinite),
              std::bit_cast<uint32_t>(static_cast<float>(x)));
  }
}

TEST(Round, OverflowsAsAsked) {
  for (const Format& format : kFormats) {
    for (const double x : {1e300, double{INFINITY}}) {
      EXPECT_EQ(RoundTo(x, format, kNearestEven, kSaturate), format.Max()) << format.name;
    }
    EXPECT_EQ(RoundTo(1e300, format, kTowardZero, kNonFinite), format.Max()) << format.name;
  }
  EXPECT_EQ(RoundTo(-61440, kE5m2, kNearestEven, kNonFinite), -INFINITY);
  EXPECT_EQ(RoundTo(464, kE4m3, kNearestEven, kNonFinite), 448);
  EXPECT_TRUE(std::isnan(RoundTo(465, kE4m3, kNearestEven, kNonFinite)));
  EXPECT_EQ(Round(-1e-9, kE4m3Fnuz, kNearestEven, kSaturate), 0U);
}

TEST(Convert, ArraysMatchTheScalarRoutinesOnEveryTarget) {
  Random random(2);
  for (const Format& format : kFormats) {
    std::vector<std::byte> codes(1 << 18);
    for (std::byte& code : codes) code = static_cast<std::byte>(random.Bits());
    const size_t count = codes.size() * 8 / format.Bits() - 3;
    test::ForEachSimdTarget([&] {
      std::vector<float> values(count);
      DecodeArray(codes.data(), format, values);
      for (size_t i = 0; i < count; ++i) {
        uint32_t code = 0;
        std::memcpy(&code, &codes[i * format.Bits() / 8], (format.Bits() + 7) / 8);
        if (format == kE2m1) code = code >> (i % 2 * 4) & 0xF;
        ASSERT_TRUE(test::SameFloat(values[i], Decode(code, format))) << format.name << " " << code;
      }
      if (format == kE2m1) return;

      // Off the grid, and mostly in range, which is what takes the vector path.
      for (size_t i = 0; i < count; ++i) {
        if (i > 2000 && !std::isfinite(values[i])) values[i] = 0;
        values[i] *= random.Pick({1.0F, 0.75F, 0.53125F, 0.9F});
      }
      std::vector<std::byte> encoded(codes.size());
      EncodeArray(values, format, kSaturate, encoded.data());
      for (size_t i = 0; i < count; ++i) {
        uint32_t code = 0;
        std::memcpy(&code, &encoded[i * format.Bits() / 8], format.Bits() / 8);
        ASSERT_EQ(code, Round(values[i], format, kNearestEven, kSaturate))
            << format.name << " " << values[i];
      }
    });
  }
}

}  // namespace
}  // namespace lastbit
