// The part of a row's trend budgets that comes from errors in its weights.
#pragma once

#include <array>
#include <numbers>

#include "verify/ops/attention/budget/formulas/score_chops.h"
#include "verify/ops/attention/budget/formulas/trend_budget.h"

namespace lastbit {

// A weight's half ulp is u_w of it at the bottom of a binade and u_w / 2 at the top. Over a binade
// its mean square is 3 / (8 ln 2) of the largest, and a uniform error has a third of that.
inline constexpr double kMeanSquareRounding = 1 / (8 * std::numbers::ln2);

// Sums over a row's keys along one direction, for one kind of denominator. h is |g| where that sums
// the weights before they are rounded, and else |g'|, which is g less the reference's.
struct RoundedSums {
  double size = 0;  // sum p h
  double worst = 0;
  double squares = 0;
  double underflow = 0;  // sum x h
  double flushed = 0;
};

// The same for errors that reach the numerator and the denominator alike. b is the biased part of
// a weight's shift, and sigma its score's deviation.
struct ShiftedSums {
  double variance = 0;        // sum p g'^2
  double uncorrelated = 0;    // sum p (the sum of (w v)^2 over the channels)
  double biased = 0;          // sum b |g'|
  double biased_squares = 0;  // sum (b g')^2
  double worst = 0;           // sum p (the reach of sigma) |g'|
  double squares = 0;         // sum (p sigma g')^2
  std::array<double, kWays> samples = {};
};

// One key of one row, along each probe. The probes are divided by the ValueUnit.
struct ProjectedKey {
  KeyError error;
  std::array<Projected, kTrends> along;
  std::array<float, kTrends> squares;  // The sum of (w v)^2 over the channels.
};

// What the replays take of a block of keys.
template <int kLanes>
struct BlockTerms {
  KeyArrays<kLanes> projected;   // g, or g'.
  KeyArrays<kLanes> sizes;       // p h
  KeyArrays<kLanes> amplitudes;  // What the worst rounding would do.
};

// Of one row.
struct KeyTrendSums {
  std::array<ShiftedSums, kTrends> shifted;
  std::array<std::array<RoundedSums, kDenominators>, kTrends> roundings;
  double mean_bias = 0;     // sum b
  double bias_squares = 0;  // sum b^2 / p

  // Chopping moves the score by `cap_slope` times what it moves the scaled dot product.
  template <int kLanes>
  void AddShifts(const RowAllowances& row, const ProjectedKey& key, const KeyChops<kLanes>& chops,
                 int lane, double cap_slope) {
    const double weight = key.error.weight;
    const double exponent = key.error.exponent;
    const double deviation = Smaller<double>(cap_slope * chops.deviation[lane], exponent);
    const double reach = Smaller<double>(cap_slope * chops.reach[lane], exponent);
    const double rest = Larger(exponent - reach - row.Sums().arithmetic.rescaling, 0.0) +
                        Smaller<double>(cap_slope * chops.bias[lane], reach);
    const double biased =
        exponent > 1 ? key.error.shift : weight * (rest * (1 + rest) + deviation * deviation);
    mean_bias += biased;
    bias_squares += biased > 0 ? biased * biased / weight : 0;
    for (int trend = 0; trend < kTrends; ++trend) {
      const Projected& g = key.along[trend];
      const double size = g.CentredSize();
      ShiftedSums& sum = shifted[trend];
      sum.variance += weight * g.Centred() * g.Centred();
      sum.uncorrelated += weight * key.squares[trend];
      sum.biased += biased * size;
      sum.biased_squares += biased * size * (biased * size);
      if (!row.Types().narrow_scores || weight == 0) continue;
      sum.worst += weight * Smaller(kDeviations * deviation, reach) * size;
      sum.squares += weight * deviation * size * (weight * deviation * size);
      for (int way = 0; way < kWays; ++way)
        sum.samples[way] += weight * cap_slope * g.Centred() * chops.samples[way][lane];
    }
  }

  // A 16-bit partial of one key, or of keys that are alike, rounds that key's weight once more. And
  // a value on the output's grid can turn a weight's error of u into a whole ulp, which is under
  // 1.5 u in the mean over a binade.
  template <int kLanes>
  void AddRoundings(const RowAllowances& allowances, const ProjectedKey& key, int at,
                    BlockTerms<kLanes>& block) {
    const Precision& precision = allowances.Types();
    const RowSums& row = allowances.Sums();

    const double weight = key.error.weight;
    const bool may_flush = precision.flushes_weights &&
                           weight - key.error.shift < precision.weight_normal * row.top_weight;
    for (int trend = 0; trend < kTrends; ++trend) {
      const Projected& g = key.along[trend];
      const double whole = g.Size(0);
      for (int rounded = 0; rounded < kDenominators; ++rounded) {
        const double size = rounded != 0 ? g.CentredSize() : whole;
        const double amplitude =
            std::max(precision.weight_roundoff * size, row.arithmetic.partial_roundoff * whole);
        const int replay = trend * kDenominators + rounded;
        block.projected[replay][at] = rounded != 0 ? g.Centred() : g.Whole();
        block.sizes[replay][at] = static_cast<float>(weight * size);
        block.amplitudes[replay][at] = static_cast<float>(weight * amplitude);

        RoundedSums& sum = roundings[trend][rounded];
        sum.size += weight * size;
        sum.worst += (weight + key.error.shift) *
                     (amplitude + precision.out_format.UnitRoundoff() / 2 * whole);
        sum.squares += weight * amplitude * (weight * amplitude);
        sum.underflow += key.error.underflow * size;
        sum.flushed += may_flush ? std::min<double>(weight, key.error.underflow) * size : 0;
      }
    }
  }
};

template <int kLanes>
struct KeyReplays {
  RoundingReplay<kLanes> rounding;
  UnderflowReplay<kLanes> underflow;
  Swallowed<kLanes> swallowed = {};
  std::array<PartialSums<kLanes>, kReplays> walks;  // Of p g.
};

// Adds p g for the block of `count` keys from `first` on.
template <int kLanes>
inline void AddWalk(int64_t first, int count, const float* weights, const float* projected,
                    PartialSums<kLanes>& walk) {
  for (int key = 0; key < count; key += kRunLength) {
    walk.AddRun((first + key) / kRunLength, [&](int k, int lane) {
      const int at = (key + k) * kLanes + lane;
      return weights[at] * projected[at];
    });
  }
}

// On a long row, most of a key's g is the sum of unrelated channels, with which no bias of its
// weight can line up. What can is the variance of g beyond what unrelated channels give, and each
// channel's own mean.
template <typename Row, typename Component>
double Coherent(const Row& row, const Component& component, const ShiftedSums& sums) {
  using Team = typename Row::Team;
  double unrelated = Team::Rank() == 0 ? sums.uncorrelated : 0;
  double means = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double mean = component(channel) * row.At(channel).mean;
    unrelated -= mean * mean;
    means += std::fabs(mean);
  }
  Team::Sum(unrelated, means);
  return std::sqrt(std::max(sums.variance - unrelated, 0.0)) + means;
}

template <int kLanes>
void SetWeightErrors(const RowAllowances& row, const RoundedSums& sum,
                     const KeyReplays<kLanes>& replays, int lane, int replay, double coherent,
                     WeightErrors& errors) {
  const Precision& precision = row.Types();
  const int rounded = replay % kDenominators;
  const double lined_up =
      std::min(sum.size, coherent + std::fabs(replays.walks[replay].Total(lane)));
  const double either_way = WeightBias(precision) * lined_up + sum.flushed;
  const auto underflow = [&](float sign) {
    // The replay does not cover weights that take on their value's own scale.
    if (precision.ScalesWeights()) return sum.underflow;
    return std::min(replays.underflow.Reach(replay, lane, sign), sum.underflow);
  };
  errors.below = either_way + underflow(-1);
  errors.above = either_way + underflow(1);
  errors.worst = sum.worst / (1 - rounded * precision.weight_roundoff);
  errors.variance = kMeanSquareRounding * sum.squares;
  replays.rounding.Get(replay, lane, errors.replays);
  // What underflow takes from the denominator makes every error larger.
  errors.Combine(errors, 1 / std::max(1 - rounded * row.Sums().totals.underflow, 0.0), Replace());
}

// `own` starts out as zeros.
template <int kLanes>
void SetKeyTrend(const RowAllowances& allowances, const KeyTrendSums& sums,
                 const KeyReplays<kLanes>& replays, int lane, int trend, double coherent,
                 TrendBudget& own) {
  const ShiftedSums& sum = sums.shifted[trend];
  const RowSums& row = allowances.Sums();
  const int replay = trend * kDenominators;
  for (int rounded = 0; rounded <= (allowances.Types().rounded_denominator ? 1 : 0); ++rounded) {
    SetWeightErrors(allowances, sums.roundings[trend][rounded], replays, lane, replay + rounded,
                    coherent, own.weights[rounded]);
  }
  own.scores_worst = sum.worst;
  own.scores_variance = sum.squares;
  own.score_samples = sum.samples;

  double either_way = sum.biased;
  if (const double lined_up = std::sqrt(sums.bias_squares) * coherent; lined_up < sum.biased) {
    either_way = lined_up;
    own.scores_worst += sum.biased - lined_up;
    own.scores_variance += sum.biased_squares;
  }
  // A factor acts on a whole partial sum, in the numerator and the denominator alike.

  either_way += std::expm1(row.arithmetic.rescaling) * replays.walks[replay + 1].Largest(lane);
  if (row.arithmetic.partial_roundoff > 0) {
    // Partials that cancel along the direction, beyond chance, are alike in every channel.
    const PartialSums<kLanes>& whole = replays.walks[replay];
    const double cancelling = std::min(whole.Highest(lane), whole.Lowest(lane)) -
                              kDeviations / 2 * whole.RootSumSquare(lane);
    either_way += row.arithmetic.partial_roundoff * 2 * std::max(cancelling, 0.0);
    for (int length = 0; length < kSplitLengths; ++length)
      own.swallowed[length] = replays.swallowed[length][replay][lane];
    if (row.keys <= kBlockKeys) own.swallowed.back() = 0;
  }
  own.below = own.above = either_way;

  // The biased shifts may raise the weights that matter, and lower the denominator.
  const double growth =
      std::exp(2 * sums.mean_bias + row.arithmetic.rescaling + row.arithmetic.denominator);
  own.Scale(allowances.Factors().key_share * growth * ValueUnit(row.largest_value));
}

}  // namespace lastbit
