#include "numerics/array_math.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "numerics/special_functions.h"
#include "support/random.h"
#include "tests/helpers/data.h"

namespace lastbit {
namespace {

TEST(Ex2Array, MatchesTheScalarModelOnEveryTarget) {
  Random random(1);
  std::vector<float> arguments = {0.0F, -0.0F, -126, -127, 128, -152, NAN, INFINITY, -INFINITY};
  for (int i = 0; i < 200000; ++i) {
    const double reach = i < 100000 ? 1 : i < 150000 ? 125 : 160;
    const double x = random.Uniform(-reach, reach);
    arguments.push_back(static_cast<float>(i % 64 == 0 ? std::round(x) : x));
  }
  for (const bool keep_subnormals : {false, true}) {
    std::vector<float> expected = arguments;
    for (float& x : expected) x = keep_subnormals ? Ex2(x) : Ex2Ftz(x);
    test::ForEachSimdTarget([&] {
      std::vector<float> results = arguments;
      Ex2Array(results, keep_subnormals);
      EXPECT_TRUE(std::ranges::equal(results, expected, test::SameFloat));
    });
  }
}

TEST(ArrayMath, FusesAndFlushesOnEveryTarget) {
  test::ForEachSimdTarget([] {
    const float near_one = 1 + 0x1p-23F;
    std::vector<float> sums(19, -(1 + 0x1p-22F));
    FmaArray(std::vector<float>(19, near_one), near_one, sums);
    EXPECT_EQ(sums, std::vector<float>(19, 0x1p-46F));
    ScaleArray(sums, -0x1p-81F);
    EXPECT_EQ(sums, std::vector<float>(19, -0x1p-127F));
    FlushArray(sums);
    for (const float sum : sums) EXPECT_TRUE(test::SameFloat(sum, -0.0F));
  });
}

}  // namespace
}  // namespace lastbit
