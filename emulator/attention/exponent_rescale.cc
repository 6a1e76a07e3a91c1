#include "emulator/attention/exponent_rescale.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "numerics/format.h"

namespace lastbit {

void ExponentStep::ScaleWeights(std::span<float> weights) const {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] *= weight_factor[i % kTileRows];
}

void ExponentStep::AddToBits(std::span<float> out) const {
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(out[i]) +
                                  static_cast<uint32_t>(addend[i % kTileRows]));
  }
}

ExponentStep ExponentRescaler::Advance(const Lanes& max, float to_natural,
                                       const std::array<int, kTileRows>& reached,
                                       const Format& weights) {
  constexpr float kLnOf2 = std::numbers::ln2_v<float>;
  constexpr float kSteepestFall = -30;     // In powers of two.
  constexpr float kMeanSignificand = 1.5;  // Turns a relative change into one of the fraction.
  constexpr float kNudge = 1e-6F;          // Keeps a zero from wrapping while m stays.
  ExponentStep step;
  for (int row = 0; row < kTileRows; ++row) {
    const float base2 = max[row] * to_natural * (1 / kLnOf2);
    if (reached[row] == 0 || !std::isfinite(base2)) continue;
    const float power = std::round(-base2);
    const float unrounded = Exp(ExpFunction::kExactExp, (base2 + power) * kLnOf2);
    const float factor = RoundTo(unrounded, weights, Rounding::kTiesAway, Overflow::kNonFinite);
    const float excess = unrounded / factor;
    if (started_[row]) {
      const float rest = (excess_[row] / excess - 1) * kMeanSignificand + kNudge;
      const float change = std::clamp(power - power_[row], kSteepestFall, -kSteepestFall) + rest;
      step.addend[row] = static_cast<int32_t>(std::round(change * 0x1p23F));
    }
    started_[row] = true;
    power_[row] = power;
    excess_[row] = excess;
    step.weight_factor[row] = factor_[row] = factor;
  }
  return step;
}

Lanes ExponentRescaler::Finish(std::span<float> out) const {
  constexpr float kLargestKept = 1e10F;
  for (float& value : out) value = std::fabs(value) <= kLargestKept ? value : 0;
  return factor_;
}

}  // namespace lastbit
