// What a matrix unit with 13-bit sums can lose of each score, from the score's own products.
#pragma once

#include <array>
#include <bit>
#include <cmath>

#include "verify/ops/attention/budget/formulas/partial_sums.h"
#include "verify/ops/attention/budget/formulas/precision.h"
#include "verify/ops/attention/budget/formulas/terms.h"

namespace lastbit {

// Of one key, in units of the score.
template <int kLanes>
struct KeyChops {
  std::array<float, kLanes> bias = {};       // May go the same way in many keys.
  std::array<float, kLanes> deviation = {};  // Of the rest.
  std::array<float, kLanes> reach = {};      // The most that both come to.
  // What every eighth product loses: eight samples of that rest, alike in keys that are alike.
  std::array<std::array<float, kLanes>, kWays> samples = {};
};

// What the products of one key need to know of their rows.
template <int kLanes>
struct ChopRows {
  bool as_stored =
      false;  // One scale serves each query and key, so the unit sees the stored codes.
  std::array<float, kLanes> scale = {};    // From the units of the products to those of the score.
  std::array<float, kLanes> lift = {};     // SubnormalLift, in the units of the products.
  std::array<float, kLanes> nonzero = {};  // Elements of the query,
  std::array<float, kLanes> used_runs = {};  // and runs of them that are not all zeros.

  // The scales are those that were left out of the products, and `query_lift` is SubnormalLift over
  // the query's.
  void SetScales(int lane, double score_scale, double query_scale, double key_scale,
                 double query_lift) {
    scale[lane] = static_cast<float>(std::fabs(score_scale) * query_scale * key_scale);
    lift[lane] = static_cast<float>(query_lift / key_scale);
  }
};

// Such a unit chops each product x toward zero, to a multiple of 2^-13 of the largest term's power
// of two. With M the largest term or partial sum, that quantum is at most
// h = 2^(floor(log2 M) - 13), so x loses at most r = x mod h. If every r is 0, the score is exact.
// Otherwise
//
//   deviation = sqrt(sum r^2 + h^2)
//   bias      = max(0, the largest partial sum of the r - z deviation / 2)
//               + 2^-14 (|sum| + largest |x|) for each run of products
//
// The last is the mean loss of the running sum itself, which loses bits only where it passes a
// power of two or meets a larger product. The reach is bias + z deviation, or, if that is less,
// the sum of the r of one sign plus 2 h for each run that has a product.
//
// Assumes that the products are added in one of the orders of PartialSums. `sum(change)` gives the
// partial sums of `change(product, lane)` over the key's products.
template <int kLanes, typename Sum>
inline KeyChops<kLanes> ChopsOf(const ChopRows<kLanes>& rows, const Sum& sum) {
  const PartialSums<kLanes> products = sum([](float x, int) { return x; });
  // Under scales that differ within a row, the unit's powers of two may lie anywhere among ours.
  const float share = static_cast<float>(kNarrowChop) * (rows.as_stored ? 1.0F : 2.0F);
  float quantum[kLanes];
  float per_quantum[kLanes];
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) {
    const float largest =
        Larger(rows.lift[lane], Larger(products.LargestInOneChain(lane), 0x1p-100F));
    quantum[lane] = share * std::bit_cast<float>(std::bit_cast<uint32_t>(largest) & 0x7F800000U);
    per_quantum[lane] = 1 / quantum[lane];
  }
  const PartialSums<kLanes> lost = sum([&](float x, int lane) {
    constexpr float kRounder = 0x1.8p23F;
    const float quanta = x * per_quantum[lane];
    const float size = std::fabs(quanta);
    const float rest = size - ((size + kRounder) - kRounder);
    const float wrapped = rest + 1;
    return std::copysign(rest < 0 ? wrapped : rest, quanta);
  });

  KeyChops<kLanes> chops;
  float largest[kLanes];
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) largest[lane] = lost.Largest(lane);
  for (int lane = 0; lane < kLanes; ++lane) {
    const float spread = lost.RootSumSquare(lane);
    if (spread == 0) continue;
    const float deviation = std::sqrt(spread * spread + 1);
    const float beyond_chance =
        Larger(largest[lane] - static_cast<float>(kDeviations / 2) * deviation, 0.0F);
    const float own = share / 2 * (products.Travel(lane) + products.Peaks(lane));
    chops.bias[lane] = rows.scale[lane] * (quantum[lane] * beyond_chance + own);
    chops.deviation[lane] = rows.scale[lane] * quantum[lane] * deviation;
    // By Cauchy-Schwarz, this bounds the sum of the |r|.
    const float sizes = spread * std::sqrt(rows.nonzero[lane]);
    const float worst = (sizes + std::fabs(lost.Total(lane))) / 2 + 2 * rows.used_runs[lane];
    chops.reach[lane] =
        Smaller(chops.bias[lane] + static_cast<float>(kDeviations) * chops.deviation[lane],
                rows.scale[lane] * quantum[lane] * worst);
  }
  for (int way = 0; way < kWays; ++way) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane)
      chops.samples[way][lane] = rows.scale[lane] * quantum[lane] * lost.OfWay(way, lane);
  }
  return chops;
}

}  // namespace lastbit
