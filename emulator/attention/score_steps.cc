#include "emulator/attention/score_steps.h"

#include <bit>
#include <numbers>

#include "numerics/special_functions.h"

namespace lastbit {

float Tanh(TanhFunction function, float x) {
  constexpr float kTwiceLog2e = 2 * std::numbers::log2e_v<float>;
  if (function == TanhFunction::kExp) return 1 - DivFull(2, Ex2(x * kTwiceLog2e) + 1);
  if (function == TanhFunction::kSigmoid) return 2 * DivFull(1, 1 + Ex2(-x * kTwiceLog2e)) - 1;
  if (function == TanhFunction::kApprox) return TanhApprox(x);
  const auto exact = static_cast<float>(std::tanh(double{x}));
  if (function == TanhFunction::kExact) return exact;
  constexpr uint32_t kElevenFractionBits = 0xFFFFF000;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(exact) & kElevenFractionBits);
}

void CapAndBias(const AttentionProblem& problem, const Recipe& recipe, const FoldedScales& folded,
                const RowTile& tile, int64_t position, std::span<float> scores) {
  const ScoreFunction& function = problem.score;
  const float sm_scale = folded.applied ? 1 : static_cast<float>(function.scale);
  const FoldedScales left = folded.applied ? FoldedScales() : folded;
  const float scale = left.Times(sm_scale, recipe.scale_order);
  const auto cap = static_cast<float>(function.softcap);
  const auto argument = [&](float raw) {
    if (recipe.cap_form == CapForm::kRatio) return raw * (scale / cap);
    if (recipe.cap_form == CapForm::kRcp) return DivFull(raw * scale, cap);
    if (recipe.cap_form == CapForm::kReciprocal) return raw * scale * (1 / cap);
    return raw * left.Times(sm_scale / cap, recipe.scale_order);
  };
  const float outer = FoldsCap(recipe, function) ? 1 : cap;
  const int64_t key = tile.origin + position;
  for (int lane = 0; lane < tile.size; ++lane) {
    if (!Sees(problem, tile, lane, position)) continue;
    const auto [token, head] = problem.PlaceOf(tile.rows[lane]);
    float& score = scores[lane];
    score = cap > 0 ? outer * Tanh(recipe.tanh, argument(score)) : score * scale;
    if (!function.slopes.empty()) {
      const int64_t zero = AlibiZero(function.alibi_origin, problem.visibility,
                                     problem.requests[tile.request], token);
      score = std::fma(function.slopes[head], static_cast<float>(key - zero), score);
    }
    score += function.bias.At(token, head, key, 0);
    // A mask that is written as the lowest float overflows on its way to base 2.
    if (score * std::numbers::log2e_v<float> == -INFINITY) score = -INFINITY;
  }
}

}  // namespace lastbit
