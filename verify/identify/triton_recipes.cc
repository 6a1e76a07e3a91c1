#include "verify/identify/triton_recipes.h"

namespace lastbit {

void ComputeAsTriton(LseBase base, Recipe& recipe) {
  recipe.score_scale = base == LseBase::kE ? ScoreScale::kNatural : ScoreScale::kBase2;
  recipe.scale_product = ScaleProduct::kFp32;
  recipe.scale_order = ScaleOrder::kInTurn;
  // The select that masks a score stands between its product and the maximum.
  recipe.weight_exponent = recipe.rescale_exponent = recipe.sink_exponent = Exponent::kDifference;
  recipe.exp = recipe.merge_exp = ExpFunction::kEx2;
  recipe.tanh = TanhFunction::kExp;
  recipe.cap_form = CapForm::kRcp;
  recipe.division = recipe.merge_division = Division::kDivFull;
  recipe.log = recipe.merge_log = LogFunction::kLogfOrLog2f;
  recipe.lse_form = LseForm::kUnfused;
  recipe.merge = Merge::kOnline;
  recipe.merge_base = base;
  recipe.merge_fusion = MergeFusion::kOld;
  SumAsTriton(4, recipe);
}

void SumAsTriton(int warps, Recipe& recipe) {
  constexpr int kMmaColumns = 8;
  recipe.sum_terms = SumTerms::kSingles;
  recipe.sum_update = SumUpdate::kFused;
  recipe.sum_each_tile = true;
  recipe.sum_group = warps > 1 ? kMmaColumns : 0;
  recipe.sum_warps = warps > 1 ? warps : 0;
  recipe.sum_lanes = 4;
  recipe.sum_run = 2;
  recipe.lane_order = recipe.group_order = Reduction::kFalling;
}

void WidenFp8AsTriton(Recipe& recipe) {
  recipe.matrix_unit = MatrixUnit::kHopperMma;
  recipe.operand_type = ValueType::kFp16;
  recipe.weight_type = ValueType::kE4m3;
  recipe.cache_scale = CacheScale::kFolded;
  recipe.interleave_scores = recipe.interleave_values = true;
}

std::vector<Recipe> TritonRecipes() {
  std::vector<Recipe> recipes;
  for (const LseBase base : AllOf<LseBase>()) {
    for (const int tile : {16, 32, 64, 128}) {
      Recipe recipe{.tile = tile};
      ComputeAsTriton(base, recipe);
      recipes.push_back(recipe);

      recipe.split_plan = SplitPlan::kEven;
      recipe.split_count = 8;
      recipe.split_granule = tile;
      recipes.push_back(recipe);

      recipe.split_count = 16;
      recipe.normalized_partials = false;
      recipe.merge = Merge::kTritonSum;
      recipes.push_back(recipe);

      recipe.split_plan = SplitPlan::kSegments;
      recipe.split_count = 0;
      recipes.push_back(recipe);

      // Kernels that are tuned for AMD's wider warps take fewer of them.
      SumAsTriton(2, recipe);
      recipe.merge_warps = 1;
      recipes.push_back(recipe);
    }
  }
  // Triton does not fold an addition into a product of fp8 operands. Each of these choices moves
  // only a few words in a million, so a search would seldom reach them all one by one.
  for (Recipe recipe : std::vector(recipes)) {
    WidenFp8AsTriton(recipe);
    recipe.score_order = ScoreOrder::kSeparate;
    recipe.accumulation = Accumulation::kFused;
    recipes.push_back(recipe);
  }
  return recipes;
}

}  // namespace lastbit
