#include "tests/helpers/random_recipe.h"

namespace lastbit {
namespace {

template <NamedEnum Enum>
void Draw(Random& random, Enum& field) {
  field = random.Pick(AllOf<Enum>());
}

// The values up to `last`. DrawLibraryHabits has the others.
template <NamedEnum Enum>
void Draw(Random& random, Enum& field, Enum last) {
  std::vector<Enum> values = AllOf<Enum>();
  values.resize(static_cast<size_t>(last) + 1);
  field = random.Pick(values);
}

void DrawProducts(Random& random, Recipe& recipe) {
  Draw(random, recipe.matrix_unit);
  Draw(random, recipe.cache_scale);
  recipe.tile = random.Pick({16, 32, 32, 48, 64, 64, 96, 128, 128, 256});
  if (random.Chance(0.5)) Draw(random, recipe.traversal);
  Draw(random, recipe.score_order);
  if (recipe.IsPaired()) recipe.odd_tile_start = random.Pick({0, 256});
  if (random.Chance(0.1)) recipe.score_parts = random.Pick({2, 4});
  recipe.interleave_scores = random.Chance(0.1);
  recipe.interleave_values = recipe.interleave_scores && random.Chance(0.5);
  if (!recipe.IsPaired() && random.Chance(0.4)) Draw(random, recipe.accumulation);
  recipe.flush_subnormals = random.Chance(0.5);
}

void DrawSoftmax(Random& random, Recipe& recipe) {
  Draw(random, recipe.score_scale);
  Draw(random, recipe.scale_product, ScaleProduct::kUnrounded);
  Draw(random, recipe.weight_exponent);
  Draw(random, recipe.rescale_exponent);
  Draw(random, recipe.exp);
  if (random.Chance(0.1)) recipe.weight_type = ValueType::kFp32;
  if (random.Chance(0.1)) recipe.weight_rounding = Rounding::kTiesAway;
  if (random.Chance(0.1)) recipe.rescale_threshold = random.Pick({6.0F, 8.0F});
  Draw(random, recipe.division, Division::kDivide);
  Draw(random, recipe.log, LogFunction::kExactLog);
  Draw(random, recipe.lse_form, LseForm::kBase2FusedMax);
  if (random.Chance(0.1)) recipe.output_rounding = Rounding::kTiesAway;
}

void DrawRowSum(Random& random, Recipe& recipe) {
  recipe.sum_rounded = random.Chance(0.2);
  Draw(random, recipe.sum_terms);
  Draw(random, recipe.sum_update);
  recipe.sum_each_tile = random.Chance(0.4);
  recipe.sum_group = random.Pick({0, 0, 0, 16, 32});
  if (random.Chance(0.2)) recipe.sum_run = 4;
  Draw(random, recipe.lane_order);
  Draw(random, recipe.group_order);
}

void DrawSplits(Random& random, Recipe& recipe) {
  using enum SplitPlan;
  recipe.split_plan = random.Pick({kNone, kNone, kEven, kChunks, kRoundRobin, kBalanced, kPacked});
  if (recipe.split_plan == kEven || recipe.split_plan == kRoundRobin) {
    recipe.split_count = random.Pick({2, 3, 4, 8, 16});
  }
  if (recipe.split_plan == kEven) recipe.split_granule = random.Pick({1, recipe.tile});
  if (recipe.split_plan == kChunks) recipe.split_length = random.Pick({64, 128, 256, 512});
  if (recipe.split_plan == kPacked) {
    recipe.split_granule = 64;
    recipe.split_overhead = random.Pick({0, 5});
  }
}

void DrawMerge(Random& random, Recipe& recipe) {
  recipe.partial_type = random.Pick({ValueType::kFp32, ValueType::kSame});
  recipe.normalized_partials = recipe.partial_type == ValueType::kSame || random.Chance(0.7);
  recipe.merge = random.Pick({Merge::kOnline, Merge::kGlobalMax, Merge::kGlobalLse});
  Draw(random, recipe.merge_base);
  Draw(random, recipe.merge_exp);
  Draw(random, recipe.merge_log, LogFunction::kExactLog);
  recipe.merge_lanes = random.Pick({1, 32});
  Draw(random, recipe.merge_fusion);
  Draw(random, recipe.merge_division, Division::kDivide);
}

}  // namespace

Recipe RandomRecipe(Random& random) {
  Recipe recipe;
  DrawProducts(random, recipe);
  DrawSoftmax(random, recipe);
  DrawRowSum(random, recipe);
  DrawSplits(random, recipe);
  DrawMerge(random, recipe);
  Draw(random, recipe.sink, SinkStage::kAfterRounding);
  recipe.empty_lse = random.Pick({EmptyLse::kMinusInfinity, EmptyLse::kPlusInfinity});
  return recipe;
}

void DrawLibraryHabits(Random& random, Recipe& recipe) {
  if (random.Chance(0.4)) {
    recipe.split_plan = random.Pick({SplitPlan::kDynamic, SplitPlan::kSegments});
    recipe.split_rows = random.Pick({16, 64});
  }
  if (random.Chance(0.5)) recipe.merge = random.Pick({Merge::kShares, Merge::kTritonSum});
  recipe.merge_warps = random.Pick({1, 2, 4, 8});
  if (recipe.split_plan != SplitPlan::kRoundRobin) Draw(random, recipe.tile_origin);
  recipe.own_keys_chained = recipe.accumulation != Accumulation::kFusedFinish && random.Chance(0.5);
  recipe.compact_lists = random.Chance(0.5);
  recipe.last_tile_unfused = random.Chance(0.5);
  if (recipe.sum_terms != SumTerms::kMatrixUnit) recipe.sum_warps = random.Pick({0, 2, 4});
  const bool base2 = recipe.exp != ExpFunction::kExpf && recipe.exp != ExpFunction::kExactExp;
  if (base2 && recipe.rescale_threshold == 0 && random.Chance(0.3)) recipe.weight_offset = 8;
  Draw(random, recipe.scale_product);
  Draw(random, recipe.scale_order);
  Draw(random, recipe.cap_form);
  Draw(random, recipe.division);
  Draw(random, recipe.log);
  Draw(random, recipe.lse_form);
  Draw(random, recipe.merge_log);
  Draw(random, recipe.merge_division);
  Draw(random, recipe.sink);
  Draw(random, recipe.sink_exponent);
}

void DrawShortcuts(Random& random, Recipe& recipe) {
  constexpr double kEach = 0.2;
  if (random.Chance(kEach)) Draw(random, recipe.query.prescale);
  if (random.Chance(kEach)) {
    Draw(random, recipe.query.type);
    Draw(random, recipe.query.part);
    Draw(random, recipe.query.scale);
    Draw(random, recipe.query.scale_rule);
    Draw(random, recipe.query.mx_rule);
  }
  if (random.Chance(kEach)) {
    recipe.weight_type = random.Pick({ValueType::kFp16, ValueType::kE4m3, ValueType::kE4m3Fnuz});
    recipe.weight_scale =
        random.Pick({1.0F, 128.0F, recipe.weight_type == ValueType::kE4m3 ? 448.0F : 240.0F});
  }
  // Weights above 1 would overflow a narrow type, and that is a fault.
  if (recipe.weight_scale > 1 || recipe.weight_type == ValueType::kE4m3Fnuz ||
      recipe.query.type != QueryType::kSame) {
    recipe.rescale_threshold = 0;
  }
  if (random.Chance(kEach)) recipe.weight_rounding = Rounding::kTowardZero;
  if (random.Chance(kEach)) recipe.output_rounding = recipe.merge_rounding = Rounding::kTowardZero;
  if (random.Chance(kEach)) recipe.exp_degree = random.Pick({2, 3, 4});
  if (random.Chance(kEach)) recipe.max_headroom = random.Pick({0.5F, 2.0F, 4.0F});
  if (random.Chance(kEach)) recipe.merge_group = random.Pick({2, 4});
  if (random.Chance(kEach)) recipe.empty_output = EmptyOutput::kNan;
}

}  // namespace lastbit
