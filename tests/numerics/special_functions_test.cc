#include "numerics/special_functions.h"

#include <gtest/gtest.h>

#include "emulator/case/case_file.h"
#include "tests/helpers/data.h"

namespace lastbit {
namespace {

TEST(SpecialFunctions, MatchHopperHardware) {
  const Case vectors = LoadCase(test::Vectors("h100-special-functions").at(0));
  const std::vector<float> x = ReadFloats(vectors.Require("x"), "x");
  const std::vector<float> y = ReadFloats(vectors.Require("y"), "y");
  const auto differing = [&](const char* name, const std::function<float(size_t)>& model) {
    const std::vector<float> hardware = ReadFloats(vectors.Require(name), name);
    int count = 0;
    for (size_t i = 0; i < hardware.size(); ++i) {
      count += std::bit_cast<uint32_t>(model(i)) != std::bit_cast<uint32_t>(hardware[i]);
    }
    return count;
  };
  ASSERT_GE(x.size(), 1000U);
  EXPECT_EQ(differing("ex2_ftz", [&](size_t i) { return Ex2Ftz(x[i]); }), 0);
  EXPECT_EQ(differing("ex2", [&](size_t i) { return Ex2(x[i]); }), 0);
  EXPECT_EQ(differing("lg2_ftz", [&](size_t i) { return Lg2Ftz(y[i]); }), 0);
  EXPECT_EQ(differing("rcp_ftz", [&](size_t i) { return RcpFtz(y[i]); }), 0);
  EXPECT_EQ(differing("div_full", [&](size_t i) { return DivFull(x[i], y[i]); }), 0);
}

// Both ends of every segment, points inside them, and the edges of the range.
TEST(SpecialFunctions, TanhMatchesHopperHardware) {
  const Case vectors = LoadCase(test::Vectors("tanh-approx-h100").at(0));
  const std::vector<float> x = ReadFloats(vectors.Require("x"), "x");
  const std::vector<float> y = ReadFloats(vectors.Require("y"), "y");
  ASSERT_GE(x.size(), 1000U);
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_TRUE(test::SameFloat(TanhApprox(x[i]), y[i])) << x[i];
    ASSERT_TRUE(test::SameFloat(TanhApprox(-x[i]), -y[i])) << x[i];
  }
}

}  // namespace
}  // namespace lastbit
