#include "emulator/attention/replay.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numbers>

#include "emulator/attention/resolve.h"
#include "tests/helpers/data.h"
#include "tests/helpers/random_recipe.h"

namespace lastbit {
namespace {

constexpr int64_t kHeads = 3;
constexpr int64_t kWidth = 96;
constexpr int64_t kValueWidth = 64;

Tensor Bell(Random& random, const Format& format, const Shape& shape) {
  std::vector<float> values(shape[0] * shape[1] * shape[2]);
  for (float& value : values) value = static_cast<float>(random.Bell());
  return TensorOfValues(format, shape, values);
}

Tensor Integers(const std::vector<int64_t>& values) {
  return TensorOfIntegers({std::ssize(values)}, values);
}

// Three causal requests. The first has more queries than keys, so one of its tokens is empty.
Case SmallCase(Random& random, const Format& queries, const Format& cache, bool sinks) {
  Case made;
  made.metadata = {{"sm_scale", "0.15"}, {"causal", "true"}, {"v_head_dim", "64"}};
  made.tensors = {{"q", Bell(random, queries, {12, kHeads, kWidth})},
                  {"kv_cache", Bell(random, cache, {4, 100, kWidth})},
                  {"qo_indptr", Integers({0, 3, 5, 12})},
                  {"kv_indptr", Integers({0, 1, 2, 5})},
                  {"kv_indices", Integers({1, 3, 2, 0, 1})},
                  {"seq_lens", Integers({2, 65, 259})}};
  if (queries.Bits() == 8) made.tensors["q_scale"] = TensorOfValues(kFp32, {1}, {{0.7F}});
  if (cache.Bits() == 8) made.tensors["kv_scale"] = TensorOfValues(kFp32, {1}, {{1.3F}});
  if (sinks) made.tensors["sinks"] = TensorOfValues(kFp32, {kHeads}, {{5.0F, -INFINITY, INFINITY}});
  return made;
}

AttentionProblem RandomProblem(Random& random) {
  const Format queries = random.Pick({kBf16, kFp16, kE4m3});
  const Format cache = random.Pick({queries, kE4m3});
  const Conventions conventions = {.lse_base = random.Pick(AllOf<LseBase>()),
                                   .lse_sink = random.Pick(AllOf<LseSink>())};
  const bool sinks = random.Chance(0.5);
  return ResolveAttention(SmallCase(random, queries, cache, sinks), conventions);
}

bool SameBits(const AttentionOutputs& a, const AttentionOutputs& b) {
  return std::ranges::equal(a.out, b.out, test::SameFloat) &&
         std::ranges::equal(a.lse, b.lse, test::SameFloat);
}

// Checks one row against the definition of attention, in fp64.
void ExpectNearDefinition(const AttentionProblem& problem, const RowTile& tile, int lane,
                          const AttentionOutputs& outputs, double tolerance) {
  const int64_t row = tile.rows[lane];
  std::vector<float> query(kWidth);
  std::vector<float> key(kWidth);
  problem.queries.ReadOperands(row, Dequantization::kExact, kFp32, query);
  std::vector<double> out(kValueWidth);
  double sum = 0;
  for (int64_t position = 0; position < tile.visible[lane]; ++position) {
    problem.keys.ReadOperands(KeyRow(problem, tile, position), Dequantization::kExact, kFp32, key);
    double score = 0;
    for (int k = 0; k < kWidth; ++k) score += double{query[k]} * key[k];
    const double weight = std::exp(score * problem.score.scale);
    sum += weight;
    for (int k = 0; k < kValueWidth; ++k) out[k] += weight * key[k];
  }
  const double total = sum + (problem.sinks.empty() ? 0 : std::exp(problem.sinks[row % kHeads]));
  for (int k = 0; k < kValueWidth; ++k) {
    ASSERT_NEAR(outputs.out[row * kValueWidth + k], sum > 0 ? out[k] / total : 0, tolerance);
  }
  const double lse = std::log(problem.lse_sink == LseSink::kIncluded ? total : sum) *
                     (problem.lse_base == LseBase::kTwo ? std::numbers::log2e : 1);
  if (std::isfinite(lse)) {
    ASSERT_NEAR(outputs.lse[row], lse, tolerance);
  } else {
    ASSERT_TRUE(std::isinf(outputs.lse[row]));
  }
}

TEST(Replay, EveryRandomRecipeComputesAttention) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    const AttentionProblem problem = RandomProblem(random);
    Recipe recipe = RandomRecipe(random);
    if (trial % 2 == 1) DrawLibraryHabits(random, recipe);
    // Beyond the generic contract.
    if (random.Chance(0.2)) recipe.merge = Merge::kPairwise;
    if (random.Chance(0.2)) recipe.operand_type = ValueType::kFp16;
    if (recipe.rescale_threshold == 0 && recipe.weight_offset == 0) {
      recipe.weight_scale = random.Pick({1.0F, 448.0F});
    }
    if (random.Chance(0.2)) {
      recipe.mask_score = -1e33F;
      recipe.initial_max = -1e30F;
    }
    const AttentionOutputs outputs = Replay(problem, recipe, {});
    for (const RowTile& tile : RowTiles(problem)) {
      for (int lane = 0; lane < tile.size; ++lane) {
        ASSERT_NO_FATAL_FAILURE(ExpectNearDefinition(
            problem, tile, lane, outputs, problem.query_format.Bits() == 8 ? 0.25 : 0.06));
      }
    }
  }
}

TEST(Replay, MatchesItsSlowTwinOnEveryTargetAndThreadCount) {
  Random random(2);
  for (int trial = 0; trial < 40; ++trial) {
    const AttentionProblem problem = RandomProblem(random);
    Recipe recipe = RandomRecipe(random);
    if (trial % 2 == 1) DrawLibraryHabits(random, recipe);
    const AttentionOutputs slow = ReplaySlowly(problem, recipe, {});
    test::ForEachSimdTarget([&] {
      EXPECT_TRUE(SameBits(Replay(problem, recipe, {.threads = 1 + trial % 3}), slow)) << trial;
    });
  }
}

TEST(Replay, ThreadsThatShareOneLongSplitKeepItsBits) {
  constexpr int64_t kKeys = 14001;  // Worth sharing, and more than one wave of three threads.
  Random random(4);
  Case source = SmallCase(random, kBf16, kBf16, false);
  std::vector<int64_t> pages(kKeys / 100 + 3);
  for (int64_t& page : pages) page = random.Between(0, 3);
  source.tensors["kv_indptr"] = Integers({0, 1, std::ssize(pages) - 1, std::ssize(pages)});
  source.tensors["kv_indices"] = Integers(pages);
  source.tensors["seq_lens"] = Integers({2, kKeys, 7});
  const AttentionProblem problem = ResolveAttention(source, {});
  using enum Accumulation;
  using enum Traversal;
  for (const auto& [traversal, accumulation] :
       {std::pair(kForward, kChained), std::pair(kBackward, kFusedFinish),
        std::pair(kForward, kUnfused), std::pair(kPairedDirect, kChained)}) {
    Recipe recipe = RandomRecipe(random);
    recipe.split_plan = SplitPlan::kNone;
    recipe.matrix_unit = MatrixUnit::kHopperWgmma;
    recipe.traversal = traversal;
    recipe.accumulation = accumulation;
    recipe.interleave_values = traversal != kForward;
    EXPECT_TRUE(SameBits(Replay(problem, recipe, {.threads = 3}), Replay(problem, recipe, {})))
        << Name(traversal) << " " << Name(accumulation);
  }
}

TEST(Replay, ARowDoesNotDependOnTheOthersInItsTile) {
  Random random(3);
  for (int trial = 0; trial < 100; ++trial) {
    const AttentionProblem problem = RandomProblem(random);
    Recipe recipe = RandomRecipe(random);
    if (trial % 2 == 1) DrawLibraryHabits(random, recipe);
    // The exception that ReplaySplit documents.
    if (recipe.IsPaired() && recipe.sum_terms == SumTerms::kMatrixUnit) continue;
    const Replayer replayer(problem, recipe);
    const RowTile whole = RowTiles(problem)[2];  // Its rows see 253 to 258 keys.
    const RowTile alone{.request = whole.request,
                        .size = 1,
                        .length = whole.visible[0],
                        .rows = {whole.rows[0]},
                        .visible = {whole.visible[0]}};
    AttentionOutputs expected = replayer.Run(whole, 3);
    expected.out.resize(kValueWidth);
    expected.lse.resize(1);
    EXPECT_TRUE(SameBits(replayer.Run(alone, 1), expected)) << trial;
  }
}

TEST(Recipe, NonsenseIsRefusedByName) {
  const auto refusal = [](const Recipe& recipe) {
    return test::RefusalOf([&] { Validate(recipe); });
  };
  EXPECT_EQ(refusal({}), "");
  EXPECT_EQ(refusal({.tile = 0}), "recipe field 'tile' is 0, but must be from 1 to 16384");
  EXPECT_EQ(refusal({.sum_lanes = 3}), "recipe field 'sum_lanes' is 3, but must be a power of two");
  EXPECT_EQ(refusal({.split_plan = SplitPlan::kChunks}),
            "the split plan 'chunks' needs a 'split_length'");
}

}  // namespace
}  // namespace lastbit
