// What accumulating the weighted values can lose, from each channel's own partial sums.
#pragma once

#include "verify/ops/attention/budget/formulas/partial_sums.h"
#include "verify/ops/attention/budget/formulas/sums.h"

namespace lastbit {

// Values of any size are multiplied to about 2^20, so that fp32 holds the squares of what they
// lose.
inline double ChainUnit(double largest_value) {
  return Pow2(20 - kFp32.StoredExponent(largest_value));
}

// h / 2, from the largest term or partial sum and the ValueLift.
inline float ChopLimit(float half_chop, float largest, float lift) {
  return half_chop * Larger(largest, lift);
}

inline float MeanChop(float product, float limit) {
  return Smaller(Larger(product, -limit), limit);
}

// One side of the loss, from the total toward that side and the largest partial sum on it.
inline float LostOnOneSide(float total, float extreme, float spread) {
  const float beyond_chance = Larger(extreme - static_cast<float>(kDeviations / 2) * spread, 0.0F);
  return Larger(total, beyond_chance) + beyond_chance;
}

// With M a channel's largest term or partial sum, a unit chops each
// product x = p v by less than h = M * `value_chop`. On average it loses c = clamp(x, -h/2, h/2).
// With L the sum of the c, L+ their largest partial sum, V the sum of their squares, and
// B = max(0, L+ - z sqrt(V) / 2) the part of L+ that chance does not explain:
//
//   lost_above = max(L, B) + B        deviation = sqrt(4 V / 3)
//
// and likewise below. B counts twice, since equal products may each lose all of h.
//
// Assumes that the products are added in one of the orders of PartialSums, and that where they
// differ, what they lose is uniform and independent.
template <int kLanes>
inline void SetChain(const PartialSums<kLanes>& own, const PartialSums<kLanes>& lost, int lane,
                     double back, ValueChain& chain) {
  const float spread = lost.RootSumSquare(lane);
  const float total = lost.Total(lane);

  chain.highest = back * own.Highest(lane);
  chain.lowest = back * own.Lowest(lane);
  chain.largest = back * own.Largest(lane);
  chain.travel = back * own.Travel(lane);
  chain.peaks = back * own.Peaks(lane);
  chain.lost_above = back * LostOnOneSide(total, lost.Highest(lane), spread);
  chain.lost_below = back * LostOnOneSide(-total, lost.Lowest(lane), spread);
  chain.deviation = back * 2 * kUniformDeviation * spread;
}

}  // namespace lastbit
