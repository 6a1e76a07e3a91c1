#include "numerics/quantize.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/random.h"
#include "tests/helpers/data.h"

namespace lastbit {
namespace {

std::vector<float> RandomValues(size_t count) {
  Random random(1);
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = static_cast<float>(random.Bell() * Pow2(static_cast<int>(i / 128 % 20) - 10));
  }
  return values;
}

TEST(Quantize, Fp8UsesTheWholeRangeAndErrsByHalfAStep) {
  const std::vector<float> values = RandomValues(1000);
  for (const Format& format : {kE4m3, kE4m3Fnuz, kE5m2}) {
    for (const Fp8Scale rule : AllOf<Fp8Scale>()) {
      const Quantized quantized = QuantizeGroups(values, format, 128, rule);
      ASSERT_EQ(quantized.scales.size(), 8U);
      std::vector<float> largest(8);
      for (size_t i = 0; i < values.size(); ++i) {
        const double element = Decode(quantized.codes[i], format);
        const double wanted = values[i] / quantized.scales[i / 128];
        EXPECT_LE(std::fabs(element - wanted), format.HalfUlp(wanted));
        largest[i / 128] = std::max<float>(largest[i / 128], std::fabs(element));
      }
      for (size_t group = 0; group < largest.size(); ++group) {
        EXPECT_GE(largest[group], format.Max() / (rule == Fp8Scale::kExact ? 1 : 2));
        const float scale = quantized.scales[group];
        EXPECT_EQ(scale == Pow2(ExponentOf(scale)), rule == Fp8Scale::kPowerOfTwo);
      }
    }
  }
  EXPECT_EQ(QuantizeTensor(values, kE4m3, Fp8Scale::kExact).scales.size(), 1U);
}

// Each rule is known by the interval that it scales an e2m1 block's largest magnitude into.
TEST(Quantize, MxRulesScaleIntoTheirIntervals) {
  for (uint32_t code = 0x3C00; code < 0x4400; ++code) {
    const float largest = Decode(code, kBf16);
    const auto scaled = [&](MxScale rule) {
      return largest / Decode(MxScaleCode(largest, kE2m1, rule), kE8m0);
    };
    EXPECT_TRUE(scaled(MxScale::kFloor) >= 4 && scaled(MxScale::kFloor) < 8) << largest;
    EXPECT_TRUE(scaled(MxScale::kRoundUp) > 3 && scaled(MxScale::kRoundUp) <= 6) << largest;
    EXPECT_TRUE(scaled(MxScale::kEven) >= 3.5 && scaled(MxScale::kEven) < 7) << largest;
    EXPECT_TRUE(scaled(MxScale::kCeil) > 2 && scaled(MxScale::kCeil) <= 4) << largest;
  }
  EXPECT_EQ(MxScaleCode(0, kE2m1, MxScale::kCeil), 0);
  EXPECT_EQ(MxScaleCode(0x1p-140F, kE2m1, MxScale::kFloor), 0);
  EXPECT_EQ(MxScaleCode(1.75F, kE4m3, MxScale::kRoundUp), 127 - 8);
  EXPECT_EQ(MxScaleCode(1.76F, kE4m3, MxScale::kRoundUp), 127 - 7);
}

TEST(Quantize, Mxfp4RoundsTiesToEvenSaturatesAndPacksLowNibbleFirst) {
  const std::vector<float> values = {7.5, -0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5};
  const Quantized quantized = QuantizeMx(values, kE2m1, MxScale::kFloor);
  EXPECT_EQ(quantized.scales, std::vector<float>{1});
  EXPECT_EQ(PackNibbles(quantized.codes), (std::vector<uint8_t>{0x87, 0x22, 0x44, 0xE6}));
}

TEST(Quantize, RefusesNan) {
  const std::vector<float> values = {1, NAN};
  EXPECT_EQ(test::RefusalOf([&] { QuantizeMx(values, kE2m1, MxScale::kEven); }),
            "cannot quantise NaN or infinity (group 0)");
}

}  // namespace
}  // namespace lastbit
