// The captures of Triton and FlashAttention-2 hold expf and logf to the hardware's bits.
#include "numerics/cuda_math.h"

#include <gtest/gtest.h>

#include <cmath>

#include "numerics/format.h"
#include "support/random.h"

namespace lastbit {
namespace {

double Ulps(float result, double exact) {
  return std::fabs(result - exact) / (2 * kFp32.HalfUlp(exact));
}

TEST(CudaMath, KeepsThePublishedErrorBounds) {
  Random random(1);
  for (int trial = 0; trial < 200000; ++trial) {
    const auto x = static_cast<float>(random.Uniform(-103, 88) * (trial % 2 == 0 ? 1 : 0.01));
    ASSERT_LE(Ulps(CudaExpf(x), std::exp(double{x})), 2) << x;
    const float y = std::exp(x);
    ASSERT_LE(Ulps(CudaLogf(y), std::log(double{y})), 1) << y;
    ASSERT_LE(Ulps(CudaLog2f(y), std::log2(double{y})), 1) << y;
  }
}

TEST(CudaMath, SpecialValues) {
  EXPECT_EQ(CudaExpf(0), 1);
  EXPECT_EQ(CudaExpf(-INFINITY), 0);
  EXPECT_EQ(CudaExpf(89), INFINITY);
  EXPECT_EQ(CudaLogf(1), 0);
  EXPECT_EQ(CudaLogf(0), -INFINITY);
  EXPECT_EQ(CudaLog2f(0x1p-140F), -140);
  EXPECT_TRUE(std::isnan(CudaLogf(-1)));
}

}  // namespace
}  // namespace lastbit
