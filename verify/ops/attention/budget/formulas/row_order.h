// What the order of a row's scores shows of a kernel's running maximum and running sum.
// A key can raise a running maximum only if it beats the keys just before it, in one direction or
// the other.
#pragma once

#include <numbers>

#include "verify/ops/attention/budget/formulas/sums.h"
#include "verify/ops/attention/budget/formulas/team.h"

namespace lastbit {

// A rise is a key that is the best of its block so far, and beats the block before. They are
// counted for blocks of kBlockKeys and, in a row of more than two stretches, of kStretch.
inline constexpr int64_t kStretch = 1024;

// A split's first two blocks may hold any number of rises, and its first two stretches those that
// short blocks show. After that, long blocks show them.
inline double MostRises(double by_block, double most_in_stretch, double by_stretch) {
  return 2 * kBlockKeys + std::min(by_block, 2 * most_in_stretch + by_stretch);
}

struct WeightProfile {
  double key_lse;
  double largest_weight;
  double mean_score;  // sum p s
  double centre;      // sum p j, from the first position that the row sees
  double rises;
  double ties;
};

inline RowOrder OrderOf(const Precision& precision, const RowKeys& span, double given_sink,
                        const WeightProfile& weights) {
  const auto keys = static_cast<double>(span.end - span.begin);
  const double top = weights.key_lse + std::log(weights.largest_weight);
  const double sink = EffectiveSink(given_sink, weights.key_lse);
  RowOrder order;
  order.rises = weights.rises;
  // A recorded split may hold all of its weight from its first key on.
  order.occupancy =
      span.splits > 1 ? 1 : std::max(weights.centre + 1, keys - weights.centre) / keys;
  // A key's running maximum lies between its own score and the highest.
  order.score_size = std::max(std::fabs(top), std::fabs(std::max(top, sink))) +
                     (top - weights.mean_score) + precision.max_headroom * std::numbers::ln2;
  order.ties = weights.ties;
  return order;
}

}  // namespace lastbit
