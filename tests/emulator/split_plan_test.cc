// The plans that no capture shows, on batches small enough to work out by hand.
#include "emulator/attention/split_plan.h"

#include <gtest/gtest.h>

namespace lastbit {
namespace {

using Starts = std::vector<std::vector<int64_t>>;

AttentionProblem Batch(const std::vector<int64_t>& lengths, int64_t processors) {
  AttentionProblem problem;
  problem.heads = 16;
  problem.keys.parts.emplace_back();
  problem.processor_count = processors;
  for (const int64_t length : lengths) {
    Request& request = problem.requests.emplace_back();
    request.first_token = problem.tokens++;
    request.tokens = 1;
    request.length = length;
  }
  return problem;
}

Starts StartsOf(const AttentionProblem& problem, const Recipe& recipe) {
  Starts starts;
  for (const std::vector<Split>& splits : PlanSplits(problem, recipe)) {
    starts.emplace_back();
    for (const Split& split : splits) starts.back().push_back(split.begin);
  }
  return starts;
}

// With 16 rows a whole tile costs 86, and one of 64 keys 16.
TEST(SplitPlan, CostedDealsBlocksByTheirCost) {
  const Recipe recipe{.tile = 512, .split_plan = SplitPlan::kCosted, .split_rows = 256};
  EXPECT_EQ(StartsOf(Batch({1100, 0, 5}, 24), recipe), (Starts{{0, 512, 1024}, {0}, {0}}));
  // Of 392 in all, the first of two processors takes 48 and two tiles, since half the second fits.
  EXPECT_EQ(StartsOf(Batch({64, 64, 64, 2048}, 2), recipe), (Starts{{0}, {0}, {0}, {0, 1024}}));
  // Five processors would be no quicker than three.
  EXPECT_EQ(StartsOf(Batch({3072}, 5), recipe), (Starts{{0, 1024, 2048}}));
}

TEST(SplitPlan, CostedSplitsEachBandOfRowsByItself) {
  AttentionProblem problem = Batch({1536}, 3);
  problem.heads = 512;
  const Recipe recipe{.tile = 512, .split_plan = SplitPlan::kCosted, .split_rows = 256};
  const SplitPlanner planner(problem, recipe);
  RowTile tile = {};
  EXPECT_EQ(planner.For(tile).back(), (Split{1024, 1536, 512}));
  tile.rows[0] = 256;
  EXPECT_EQ(planner.For(tile).back(), (Split{512, 1536, 512}));

  // Three bands of 128 rows fill the three processors, so no keys are split.
  problem.heads = 384;
  EXPECT_EQ(StartsOf(problem, recipe), Starts{{0}});
}

TEST(SplitPlan, RoundRobinDealsTilesAndNeverMakesAnEmptySplit) {
  const auto plan = PlanSplits(Batch({1000, 65, 0}, 304),
                               {.split_plan = SplitPlan::kRoundRobin, .split_count = 3});
  EXPECT_EQ(plan[0], (std::vector<Split>{{0, 1000, 192}, {64, 1000, 192}, {128, 1000, 192}}));
  EXPECT_EQ(plan[1], (std::vector<Split>{{0, 65, 128}, {64, 65, 128}}));
  EXPECT_EQ(plan[2].size(), 1U);
}

TEST(SplitPlan, SegmentsAreAPowerOfTwoFromEightToAsManyAsThereAreTiles) {
  const auto second_start = [](size_t requests, int64_t length) {
    return StartsOf(Batch(std::vector(requests, length), 132),
                    {.split_plan = SplitPlan::kSegments})[0][1];
  };
  EXPECT_EQ(second_start(1, 3000), 64);
  EXPECT_EQ(second_start(1, 65536), 65536 / 128);
  EXPECT_EQ(second_start(48, 8192), 8192 / 32);
  EXPECT_EQ(second_start(600, 8192), 8192 / 8);
}

TEST(SplitPlan, WithoutACountOccupancyChoosesOne) {
  const auto count = [](size_t requests, int64_t length, int shortest) {
    const Recipe recipe{.split_plan = SplitPlan::kRoundRobin, .split_length = shortest};
    return PlanSplits(Batch(std::vector(requests, length), 256), recipe)[0].size();
  };
  EXPECT_EQ(count(4, 8192, 0), 16U);
  EXPECT_EQ(count(64, 8192, 0), 4U);
  EXPECT_EQ(count(256, 8192, 0), 1U);
  EXPECT_EQ(count(4, 512, 128), 4U);
}

TEST(SplitPlan, CappedFollowsLengthAndIdleProcessorsAndAbsorbsATail) {
  const Recipe recipe{.split_plan = SplitPlan::kCapped,
                      .split_count = 32,
                      .split_length = 196,
                      .split_granule = 16,
                      .split_tail = 4};
  EXPECT_EQ(StartsOf(Batch({100, 400, 4000}, 9), recipe), (Starts{{0}, {0, 208}, {0, 1344, 2688}}));
  const Recipe even{
      .split_plan = SplitPlan::kEven, .split_count = 16, .split_granule = 16, .split_tail = 4};
  EXPECT_EQ(StartsOf(Batch({36, 37}, 304), even), (Starts{{0, 16}, {0, 16, 32}}));
}

TEST(SplitPlan, PackedChargesEveryPieceItsOverhead) {
  // 10 + 1 + 20 granules and 3 overheads of 2 over 3 parts: a budget of 13 + 2.
  const Recipe recipe{.split_plan = SplitPlan::kPacked, .split_granule = 16, .split_overhead = 2};
  EXPECT_EQ(StartsOf(Batch({160, 1, 320}, 3), recipe), (Starts{{0}, {0}, {0, 208}}));
}

TEST(SplitPlan, PackedChargesNoOverheadToABatchOfFewRows) {
  AttentionProblem problem = Batch({160, 1, 320}, 3);
  const Recipe recipe{.split_plan = SplitPlan::kPacked,
                      .split_granule = 16,
                      .split_overhead = 2,
                      .split_overhead_min_rows = problem.heads + 1};
  EXPECT_EQ(StartsOf(problem, recipe), (Starts{{0}, {0}, {0, 176}}));
  problem.requests[1].tokens = 2;
  EXPECT_EQ(StartsOf(problem, recipe), (Starts{{0}, {0}, {0, 208}}));
}

TEST(SplitPlan, TheCaseOutranksTheRecipe) {
  AttentionProblem problem = Batch({100, 100}, 132);
  problem.num_kv_splits = 2;
  problem.requests[1].split_starts = {0, 7, 90};
  EXPECT_EQ(StartsOf(problem, {.split_plan = SplitPlan::kEven, .split_count = 4}),
            (Starts{{0, 50}, {0, 7, 90}}));
}

}  // namespace
}  // namespace lastbit
