// Arithmetic that is coarser, or less careful, than the contract says.
#include <algorithm>

#include "numerics/convert.h"
#include "verify/ops/attention/faults/fault_hooks.h"

namespace lastbit {
namespace {

constexpr std::string_view kScaledFp8 = "generic-fp8-weights";

void UnderflowWeights(const CallContext& /*context*/, FaultHooks& hooks) {
  hooks.recipe.weight_type = ValueType::kE4m3;
  hooks.recipe.weight_scale = 1;
  hooks.recipe.sum_rounded = false;
}

void SaturateWeights(const CallContext& /*context*/, FaultHooks& hooks) {
  hooks.recipe.weight_type = ValueType::kE4m3;
  hooks.recipe.weight_scale = 256;
  hooks.recipe.rescale_threshold = 4;
}

// One tile stands for one partition.
void NormalizeFirst(const CallContext& context, FaultHooks& hooks) {
  if (context.recipe.split_plan != SplitPlan::kRoundRobin)
    hooks.recipe.tile = static_cast<int>(hooks.Number());
  hooks.recipe.weight_type = ValueType::kFp32;
  hooks.value_product = [](TileProduct product, float* sums) {
    Array<float> weights(product.left, product.left + ptrdiff_t{product.depth} * kTileRows);
    Lanes totals = {};
    for (size_t i = 0; i < weights.size(); ++i) totals[i % kTileRows] += weights[i];
    for (size_t i = 0; i < weights.size(); ++i) {
      if (weights[i] != 0) weights[i] /= totals[i % kTileRows];
    }
    RoundArray(weights, kE4m3, Overflow::kSaturate);
    ScaleTile(totals.data(), product.depth, weights.data());
    product.left = weights.data();
    MultiplyTile(product, sums);
  };
}

std::span<float> SumsOf(const TileProduct& product, float* sums) {
  return {sums, static_cast<size_t>(product.columns) * kTileRows};
}

void TruncateAccumulator(const CallContext& /*context*/, FaultHooks& hooks) {
  static constexpr int kStep = 32;
  constexpr uint32_t kKeeps13Bits = ~uint32_t{0} << (kFp32.fraction_bits - 13);
  hooks.recipe.accumulation = Accumulation::kChained;
  hooks.value_product = [](const TileProduct& product, float* sums) {
    for (int done = 0; done < product.depth; done += kStep) {
      TileProduct step = product;
      step.left += ptrdiff_t{done} * kTileRows;
      step.right += done * product.depth_stride;
      step.depth = std::min(kStep, product.depth - done);
      MultiplyTile(step, sums);
      for (float& sum : SumsOf(product, sums)) {
        sum = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) & kKeeps13Bits);
      }
    }
  };
}

void RoundAccumulator(const CallContext& /*context*/, FaultHooks& hooks) {
  hooks.recipe.accumulation = Accumulation::kChained;
  hooks.value_product = [format = FormatNamed(hooks.variant)](const TileProduct& product,
                                                              float* sums) {
    MultiplyTile(product, sums);
    RoundArray(SumsOf(product, sums), format, Overflow::kNonFinite);
  };
}

void RoundScores(const CallContext& context, FaultHooks& hooks) {
  const Format& format = context.problem.query_format == kFp16 ? kFp16 : kBf16;
  const auto scale = static_cast<float>(hooks.Is("raw") ? 1 : context.problem.score.scale);
  hooks.recipe.score_parts = 1;
  hooks.recipe.odd_tile_start = 0;
  hooks.recipe.score_order = ScoreOrder::kLatentFirst;
  hooks.score_product = [format, scale](const TileProduct& product, float* sums) {
    MultiplyTile(product, sums);
    for (float& sum : SumsOf(product, sums)) sum *= scale;
    RoundArray(SumsOf(product, sums), format, Overflow::kNonFinite);
    for (float& sum : SumsOf(product, sums)) sum /= scale;
  };
}

void DropRope(const CallContext& context, FaultHooks& hooks) {
  const int latent = context.problem.latent_width;
  if (latent == context.problem.qk_width) return;
  hooks.recipe.score_parts = 1;
  hooks.recipe.odd_tile_start = 0;
  hooks.recipe.score_order = ScoreOrder::kLatentFirst;
  hooks.score_product = [latent](TileProduct product, float* sums) {
    product.depth = latent;
    MultiplyTile(product, sums);
  };
}

void FiniteSentinel(const CallContext& context, FaultHooks& hooks) {
  if (hooks.Is("zero")) {
    hooks.recipe.initial_max = 0;
    return;
  }
  const OperandPlan plan(context.problem, context.recipe);
  const ScoreFunction& function = context.problem.score;
  const double scale = function.IsPlain() ? std::fabs(function.scale * plan.score_scale) : 1;
  hooks.recipe.mask_score = static_cast<float>(hooks.Is("raw") ? -5e4 : -5e4 / scale);
  hooks.recipe.initial_max = ScoreUnits(context.recipe, context.problem.score, plan.folded)
                                 .Scaled(hooks.recipe.mask_score);
}

// Each tile's share of O keeps the weight that it had when it was added. This adds what the
// rescaling took from it, so that rows whose maximum never rises keep their bits.
void UndoRescaling(const SplitRun& run, SplitState& state) {
  const Recipe& recipe = run.setting.recipe;
  const Split& split = run.split;
  const int64_t tiles = (split.end + split.stride - 1) / split.stride;
  const float to_natural = run.setting.units.Factor(LseBase::kE);
  Lanes running = AllLanes(-INFINITY);
  for (int64_t step = 0; step + 1 < tiles; ++step) {
    const int64_t first =
        (recipe.traversal == Traversal::kBackward ? tiles - 1 - step : step) * split.stride;
    const SplitState tile =
        ReplaySplit(run.setting, run.rows, run.queries,
                    {first, std::min(first + recipe.tile, split.end), recipe.tile});
    for (int lane = 0; lane < kTileRows; ++lane) {
      if (tile.sum[lane] == 0) continue;
      running[lane] = std::max(running[lane], tile.max[lane]);
      if (running[lane] >= state.max[lane]) continue;
      const float excess = std::exp((tile.max[lane] - running[lane]) * to_natural) -
                           std::exp((tile.max[lane] - state.max[lane]) * to_natural);
      for (size_t i = lane; i < state.out.size(); i += kTileRows)
        state.out[i] += excess * tile.out[i];
    }
  }
}

void SkipRescaling(const CallContext& /*context*/, FaultHooks& hooks) {
  if (hooks.recipe.accumulation == Accumulation::kFusedFinish) {
    hooks.recipe.accumulation = Accumulation::kFused;
  }
  hooks.state = UndoRescaling;
}

void Truncate(const CallContext& /*context*/, FaultHooks& hooks) {
  if (hooks.Is("weights")) {
    hooks.recipe.weight_rounding = Rounding::kTowardZero;
  } else {
    hooks.recipe.output_rounding = hooks.recipe.merge_rounding = Rounding::kTowardZero;
  }
}

}  // namespace

std::vector<AttentionFault> PrecisionFaults() {
  using enum FaultPlace;
  return {
      {.name = "rescale-skipped",
       .place = kRecipe,
       .wrong = "The accumulator is not rescaled when the running maximum rises.",
       .exposed_by = "Scores that rise from tile to tile within one split.",
       .depends = Depends::kOnTile,
       .plant = SkipRescaling},
      {.name = "finite-max-sentinel",
       .place = kRecipe,
       .wrong = "The running maximum and the mask start at -5e4 or 0, not at -inf.",
       .exposed_by = "A row whose scores all lie well below that value.",
       .variants = {"raw", "scaled", "zero"},
       .plant = FiniteSentinel},
      {.name = "rope-dropped",
       .place = kRecipe,
       .wrong = "Scores leave out the rope part.",
       .exposed_by = "Queries and keys whose rope parts are not zero.",
       .plant = DropRope},
      {.name = "fp8-p-underflow",
       .place = kRecipe,
       .wrong = "Weights are rounded to e4m3 unscaled, so those below 2^-10 of the largest vanish.",
       .exposed_by = "An early key about 8 above a long tail, with values of one sign.",
       .contract = kScaledFp8,
       .depends = Depends::kOnTile,
       .plant = UnderflowWeights},
      {.name = "fp8-p-normalised-first",
       .place = kRecipe,
       .wrong = "Weights are divided by their partition's sum first, and are subnormal in e4m3.",
       .exposed_by = "Nearly flat scores over hundreds of keys.",
       .variants = {"256", "512", "16384"},
       .contract = kScaledFp8,
       .plant = NormalizeFirst},
      {.name = "fp8-p-saturates",
       .place = kRecipe,
       .wrong = "Weights scaled by 256 meet a lazily updated maximum, and are clamped at 448.",
       .exposed_by = "A later tile whose maximum is higher by 1 to 2.5.",
       .contract = kScaledFp8,
       .depends = Depends::kOnTile,
       .plant = SaturateWeights},
      {.name = "accumulator-truncated",
       .place = kRecipe,
       .wrong = "The output accumulator is chopped to 13 fraction bits after every 32 keys.",
       .exposed_by = "Many thousand keys in one split, with values of one sign.",
       .contract = "generic-unsplit",
       .depends = Depends::kOnTile,
       .plant = TruncateAccumulator},
      {.name = "accumulator-rounded",
       .place = kRecipe,
       .wrong = "The output accumulator is kept in 16 bits from tile to tile.",
       .exposed_by = "Many tiles in one split, with values of one sign.",
       .variants = {"bf16", "fp16"},
       .depends = Depends::kOnTile,
       .plant = RoundAccumulator},
      {.name = "scores-rounded",
       .place = kRecipe,
       .wrong = "Scores pass through the queries' 16-bit type.",
       .exposed_by = "Scores far from 0.",
       .variants = {"raw", "scaled"},
       .plant = RoundScores},
      {.name = "conversion-truncated",
       .place = kRecipe,
       .wrong = "The output or the weights are narrowed by chopping, not by rounding.",
       .exposed_by = "A test of each row's bias.",
       .variants = {"output", "weights"},
       .plant = Truncate},
  };
}

}  // namespace lastbit
