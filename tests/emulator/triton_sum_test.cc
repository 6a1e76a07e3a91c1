#include "emulator/attention/triton_sum.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/random.h"

namespace lastbit {
namespace {

// The steps of the PTX that Triton 3.6 makes of tl.sum(sums * weights) over 128 parts on one warp.
TEST(TritonSum, AThreadAddsTheNeighbouringNumbersThatItLoaded) {
  Random random(1);
  for (int trial = 0; trial < 20; ++trial) {
    std::array<float, 128> sums{};
    std::vector<WeightedRow> parts;
    for (float& sum : sums) {
      sum = static_cast<float>(random.Uniform(1, 64));
      parts.push_back({{&sum, 1}, static_cast<float>(random.Uniform(0, 1))});
    }
    std::array<float, 32> lanes{};
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      const size_t first = 4 * lane;
      lanes[lane] = sums[first + 1] * parts[first + 1].weight;
      for (const size_t part : {first, first + 2, first + 3}) {
        lanes[lane] = std::fma(sums[part], parts[part].weight, lanes[lane]);
      }
    }
    for (size_t step = 16; step > 0; step /= 2) {
      for (size_t lane = 0; lane < step; ++lane) lanes[lane] += lanes[lane + step];
    }
    const Recipe recipe{.merge_warps = 1, .merge_fusion = MergeFusion::kOld};
    EXPECT_EQ(TritonReduction(recipe, 128, 512).AddNumbers(parts)[0], lanes[0]);
  }
}

}  // namespace
}  // namespace lastbit
