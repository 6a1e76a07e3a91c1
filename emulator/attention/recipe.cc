#include "emulator/attention/recipe.h"

#include <bit>

namespace lastbit {
namespace {

void RequireBetween(std::string_view key, double value, double low, double high) {
  if (value >= low && value <= high) return;
  Refuse("recipe field '{}' is {}, but must be from {} to {}", key, value, low, high);
}

void RequirePowerOfTwo(std::string_view key, int value, int high) {
  RequireBetween(key, value, 1, high);
  if (std::has_single_bit(static_cast<unsigned>(value))) return;
  Refuse("recipe field '{}' is {}, but must be a power of two", key, value);
}

}  // namespace

const Format& FormatOf(ValueType type, const Format& same) {
  return type == ValueType::kSame ? same : FormatNamed(Name(type));
}

std::optional<std::string> Contradiction(const Recipe& recipe) {
  const SplitPlan plan = recipe.split_plan;
  if ((plan == SplitPlan::kChunks || plan == SplitPlan::kCapped) && recipe.split_length == 0) {
    return Text("the split plan '{}' needs a 'split_length'", Name(plan));
  }
  if (recipe.IsPaired() && recipe.accumulation != Accumulation::kChained) {
    return Text("the traversal '{}' needs the accumulation 'chained'", Name(recipe.traversal));
  }
  if (recipe.rescale == Rescaling::kExponentAdd &&
      (recipe.IsPaired() || recipe.accumulation == Accumulation::kFusedFinish ||
       recipe.sum_rounded || recipe.sum_terms == SumTerms::kMatrixUnit)) {
    return "the rescale 'exponent-add' cannot go with a paired traversal, the accumulation "
           "'fused-finish' or a sum of rounded weights";
  }
  if (recipe.weight_offset > 0 &&
      (recipe.exp == ExpFunction::kExpf || recipe.exp == ExpFunction::kExactExp)) {
    return Text("a 'weight_offset' needs an exp of base 2, not '{}'", Name(recipe.exp));
  }
  if (recipe.own_keys_chained && recipe.accumulation == Accumulation::kFusedFinish) {
    return "'own_keys_chained' cannot go with the accumulation 'fused-finish'";
  }
  if (recipe.tile_origin != TileOrigin::kSplit && plan == SplitPlan::kRoundRobin) {
    return "the split plan 'round-robin' needs the tile_origin 'split'";
  }
  if (recipe.sum_warps > 0 && recipe.sum_terms == SumTerms::kMatrixUnit) {
    return "'sum_warps' cannot go with the sum_terms 'matrix-unit'";
  }
  return std::nullopt;
}

void Validate(const Recipe& recipe) {
  constexpr int kLongestTile = 1 << 14;
  constexpr int kMostProcessors = 1 << 16;
  RequireBetween("tile", recipe.tile, 1, kLongestTile);
  RequireBetween("odd_tile_start", recipe.odd_tile_start, 0, kLongestTile);
  RequireBetween("score_parts", recipe.score_parts, 1, 64);
  RequireBetween("mask_score", recipe.mask_score, -INFINITY, 0);
  RequireBetween("initial_max", recipe.initial_max, -INFINITY, 0);
  RequireBetween("rescale_threshold", recipe.rescale_threshold, 0, 64);
  RequireBetween("max_headroom", recipe.max_headroom, 0, 64);
  if (recipe.exp_degree != 0) RequireBetween("exp_degree", recipe.exp_degree, 2, 4);
  RequireBetween("weight_scale", recipe.weight_scale, 0x1p-16, 0x1p16);
  RequireBetween("sum_group", recipe.sum_group, 0, kLongestTile);
  RequirePowerOfTwo("sum_lanes", recipe.sum_lanes, 256);
  RequireBetween("sum_run", recipe.sum_run, 1, kLongestTile);
  RequireBetween("split_count", recipe.split_count, 0, kMostProcessors);
  RequireBetween("split_length", recipe.split_length, 0, 1 << 30);
  RequireBetween("split_granule", recipe.split_granule, 1, 1 << 20);
  RequireBetween("split_overhead", recipe.split_overhead, 0, 1 << 20);
  RequireBetween("split_overhead_min_rows", recipe.split_overhead_min_rows, 0, 1 << 20);
  RequireBetween("split_tail", recipe.split_tail, 0, 1 << 20);
  RequireBetween("split_rows", recipe.split_rows, 1, 1 << 20);
  RequireBetween("processor_count", recipe.processor_count, 1, kMostProcessors);
  RequireBetween("merge_online_up_to", recipe.merge_online_up_to, 0, kMostProcessors);
  RequireBetween("merge_group", recipe.merge_group, 0, kMostProcessors);
  RequirePowerOfTwo("merge_lanes", recipe.merge_lanes, 256);
  RequirePowerOfTwo("merge_warps", recipe.merge_warps, 32);
  RequireBetween("weight_offset", recipe.weight_offset, 0, 15);
  RequireBetween("sum_warps", recipe.sum_warps, 0, 32);
  RequireBetween("split_empty_granules", recipe.split_empty_granules, 0, 1);

  if (const auto reason = Contradiction(recipe)) Refuse("{}", *reason);
}

}  // namespace lastbit
