// Rescaling O by an integer add to its bits, as Ascend's MLA decode does. docs/recipes.md gives the
// steps, and their two defects.
#pragma once

#include <cstdint>

#include "emulator/attention/softmax_steps.h"

namespace lastbit {

// What one tile does. O is kept in units of 2^-n, with n the integer nearest to -m / ln 2.
struct ExponentStep {
  Lanes weight_factor = AllLanes(1);  // e^m * 2^n, rounded to the weights' type.
  std::array<int32_t, kTileRows> addend = {};

  // Both take values that are laid out [any][kTileRows].
  void ScaleWeights(std::span<float> weights) const;
  // A zero has no exponent to lower, so it wraps round to a huge number or to NaN.
  void AddToBits(std::span<float> out) const;
};

class ExponentRescaler {
 public:
  // `max` is m after the tile, and `to_natural` takes it to natural units.
  ExponentStep Advance(const Lanes& max, float to_natural,
                       const std::array<int, kTileRows>& reached, const Format& weights);

  // Clears what has wrapped round, and with it any true sum that is as large. Returns the factor
  // that O has and l lacks.
  Lanes Finish(std::span<float> out) const;

 private:
  std::array<bool, kTileRows> started_ = {};
  Lanes power_ = {};  // n
  Lanes factor_ = AllLanes(1);
  Lanes excess_ = AllLanes(1);  // The factor before its rounding, over the factor.
};

}  // namespace lastbit
