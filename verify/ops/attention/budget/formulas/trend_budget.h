// How far rounding can move rows along a trend. docs/budgets.md derives each part.
#pragma once

#include <array>
#include <cmath>

#include "verify/ops/attention/budget/formulas/partial_sums.h"
#include "verify/ops/attention/budget/formulas/trend.h"
#include "verify/ops/attention/budget/formulas/weight_replay.h"

namespace lastbit {

// Each `Combine` below calls `combine(a part, the other's part times its power of the weight)`.
template <typename Numbers, typename Operation>
void CombineEach(Numbers& mine, const Numbers& theirs, double weight, const Operation& combine) {
  for (size_t i = 0; i < mine.size(); ++i) combine(mine[i], weight * theirs[i]);
}

struct Replace {
  void operator()(double& mine, double theirs) const { mine = theirs; }
};

// From rounding the weights.
struct WeightErrors {
  double below = 0;  // Biased.
  double above = 0;
  double worst = 0;
  double variance = 0;         // As if no two tied.
  ReplayResults replays = {};  // These show the ones that do.

  template <typename Operation>
  void Combine(const WeightErrors& other, double weight, const Operation& combine) {
    combine(below, weight * other.below);
    combine(above, weight * other.above);
    combine(worst, weight * other.worst);
    combine(variance, weight * weight * other.variance);
    CombineEach(replays, other.replays, weight, combine);
  }
};

// The errors of single channels that are not biased.
struct ChannelScatter {
  double worst = 0;
  // Of rounding numbers the size of the output: as if no two tied, and by where within an ulp the
  // output and the output before its sink lie. Those at one place may all round the same way.
  double amplitude = 0;
  double variance = 0;
  std::array<std::array<double, kGridPlaces>, 2> places = {};
  // Of accumulating, and of partials that cancel. The contract allows far more of these than most
  // kernels have, so the error that the trend leaves unexplained is a second bound on them.
  double other_amplitude = 0;
  double other_variance = 0;
  double unexplained = 0;    // sum (w times that error)^2
  double squares = 0;        // sum (w a)^2, with a the amplitude of all a channel's errors
  double fourth_powers = 0;  // sum (w a)^4

  template <typename Operation>
  void Combine(const ChannelScatter& other, double weight, const Operation& combine) {
    const double square = weight * weight;
    combine(worst, weight * other.worst);
    combine(amplitude, weight * other.amplitude);
    combine(variance, square * other.variance);
    for (size_t i = 0; i < places.size(); ++i)
      CombineEach(places[i], other.places[i], weight, combine);
    combine(other_amplitude, weight * other.other_amplitude);
    combine(other_variance, square * other.other_variance);
    combine(unexplained, square * other.unexplained);
    combine(squares, square * other.squares);
    combine(fourth_powers, square * square * other.fourth_powers);
  }
  double Deviation() const;
};

// Of one row, or of many: every part adds.
struct TrendBudget {
  // Along the probe w: the error, and what it would be if the factor were off by 1.
  double error = 0;
  double signal = 0;

  // Biased errors, which add up in full.
  double below = 0;
  double above = 0;
  std::array<double, kSplitLengths> swallowed = {};

  // For a denominator that sums the weights before they are rounded, and for one that does after.
  std::array<WeightErrors, kDenominators> weights;

  // Errors of single scores, as if no two were alike, and sampled, which shows those that are.
  double scores_worst = 0;
  double scores_variance = 0;
  std::array<double, kWays> score_samples = {};

  ChannelScatter channels;

  template <typename Operation>
  void Combine(const TrendBudget& other, double weight, const Operation& combine) {
    combine(error, weight * other.error);
    combine(signal, weight * other.signal);
    combine(below, weight * other.below);
    combine(above, weight * other.above);
    CombineEach(swallowed, other.swallowed, weight, combine);
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i].Combine(other.weights[i], weight, combine);
    combine(scores_worst, weight * other.scores_worst);
    combine(scores_variance, weight * weight * other.scores_variance);
    CombineEach(score_samples, other.score_samples, weight, combine);
    channels.Combine(other.channels, weight, combine);
  }
  void Add(const TrendBudget& other) {
    Combine(other, 1, [](double& mine, double theirs) { mine += theirs; });
  }
  void Scale(double weight) { Combine(*this, weight, Replace()); }
  void Clear() {
    Combine(*this, 0, [](double& mine, double) { mine = 0; });
  }

  // For an error of this sign.
  double Allowance(double sign) const;
};

using RowTrendBudgets = std::array<TrendBudget, kTrends>;

// The deviation of the sum of the rounding errors, as all the numbers move through one ulp.
inline double DeviationOverGrid(const std::array<double, kGridPlaces>& places) {
  double squares = 0;
  for (int shift = 0; shift < kGridPlaces; ++shift) {
    double sum = 0;
    for (int place = 0; place < kGridPlaces; ++place) {
      sum += places[place] * (1 - (2.0 * ((place + shift) % kGridPlaces) + 1) / kGridPlaces);
    }
    squares += sum * sum;
  }
  return std::sqrt(squares / kGridPlaces);
}

// To nearest, so that noise does not part the copies of a short number.
inline size_t PlaceOnGrid(double value, const Format& format) {
  const double sixteenths = std::fabs(value) / (2 * format.HalfUlp(value)) * kGridPlaces;
  return static_cast<size_t>(std::llround(sixteenths)) % kGridPlaces;
}

// An output that is rounded before its sink is applied lies on the grid. A small sink then moves it
// by the same share of an ulp in many channels, and the second rounding takes that back in all.
// Returns the error of that rounding along the probe, replayed on the reference.
template <typename Row, typename Probe>
double RoundingAfterSink(const Row& row, const Probe& probe) {
  using Team = typename Row::Team;
  const double key_share = row.Factors().key_share;
  const bool rounds_twice =
      row.Types().output_roundings > 1 || row.Sums().arithmetic.partial_roundoff > 0;
  if (key_share == 1 || !rounds_twice) return 0;
  const auto rounded = [&](double value) -> double {
    return RoundTo(static_cast<float>(value), row.Types().out_format, Rounding::kNearestEven,
                   Overflow::kSaturate);
  };
  double error = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double moved = key_share * rounded(row.At(channel).mean);
    error += probe(channel) * (rounded(moved) - moved);
  }
  Team::Sum(error);
  return error;
}

// The parts of a TrendBudget that a row's channels add to.
struct ChannelTrend {
  double error = 0;
  double signal = 0;
  double below = 0;
  double above = 0;
  ChannelScatter channels;
};

// Adds the errors that arise channel by channel, and the factors on the whole row.
//
// Partials that lie near the grid round back to it, which loses a part of the output no larger than
// their rounding E. That part is in the direction itself, so it counts by min(E, E^2 / signal).
template <typename Row, typename Probe>
ChannelTrend WithChannels(const Row& row, int trend, const Probe& probe, const TrendBudget& keys) {
  using Team = typename Row::Team;
  const Format& format = row.Types().out_format;
  const RowFactors& factors = row.Factors();
  const RowArithmetic& arithmetic = row.Sums().arithmetic;
  const double roundings = row.Types().output_roundings +
                           (arithmetic.partial_roundoff > 0 ? row.Types().merge_levels : 0);
  ChannelTrend sum;
  if (Team::Rank() == 0) {
    sum.below = keys.below;
    sum.above = keys.above;
  }
  double either_way = 0;
  double squared_partials = 0;
  double reference = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double direction = probe(channel);
    if (direction == 0) continue;
    const double length = std::fabs(direction);
    const ChannelSums sums = row.At(channel);
    const double out = row.Out(channel);
    const double size = (std::fabs(out) + std::fabs(row.Error(channel))) *
                        (1 + 2 * roundings * format.UnitRoundoff());
    const ChannelErrors own = row.ErrorsOfChannel(sums, size);
    sum.below += length * (direction > 0 ? own.below : own.above);
    sum.above += length * (direction > 0 ? own.above : own.below);
    either_way += length * (roundings * format.HalfUlp(out) / kGridPlaces +
                            factors.common * std::fabs(row.Error(channel)));

    const double partial =
        std::min(own.partial_spread, arithmetic.partial_roundoff * std::fabs(out));
    const double plain = length * std::hypot(own.output_rounding, partial);
    const double other =
        length * (own.partial_spread - partial + own.accumulation / kUniformDeviation);
    const double whole = (plain + other) * (plain + other);
    ChannelScatter& scatter = sum.channels;
    scatter.worst +=
        length * (own.output_rounding + own.partial_total + kDeviations * own.accumulation);
    scatter.amplitude += plain;
    scatter.variance += plain * plain / 3;
    scatter.places[0][PlaceOnGrid(out, format)] += plain;
    scatter.places[1][PlaceOnGrid(sums.mean, format)] += plain;
    scatter.other_amplitude += other;
    scatter.other_variance += other * (other + 2 * length * partial) / 3;
    scatter.squares += whole;
    scatter.fourth_powers += whole * whole;

    sum.error += direction * row.Error(channel);
    sum.signal += direction * TrendDirection(row, trend, channel);
    // Only weights that tie let more than two partials cancel.
    const double halves = 2 * factors.gain * arithmetic.partial_roundoff * sums.chain->largest;
    const double swallowing =
        std::clamp(halves, arithmetic.tied_share * own.partial_spread, own.partial_spread);
    squared_partials += swallowing * swallowing;
    reference += direction * out;
  }
  Team::Sum(sum, either_way, squared_partials, reference);
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double fitted = sum.error / sum.signal * TrendDirection(row, trend, channel);
    const double left = probe(channel) * (row.Error(channel) - fitted);
    sum.channels.unexplained += left * left;
  }
  Team::Sum(sum.channels.unexplained);
  either_way += Smaller(squared_partials / std::fabs(sum.signal), std::sqrt(squared_partials));
  either_way += (factors.sink_error + factors.common) * std::fabs(reference);
  // A denominator that comes out too small makes the row too large.
  const double larger = factors.gain * factors.sum_error * std::fabs(reference);
  const double smaller =
      factors.gain * factors.carried * arithmetic.denominator_excess * std::fabs(reference);
  const double second = RoundingAfterSink(row, probe);
  sum.below += either_way + (reference > 0 ? smaller : larger) + std::max(-second, 0.0);
  sum.above += either_way + (reference > 0 ? larger : smaller) + std::max(second, 0.0);
  return sum;
}

// The weight that would make the allowance of a tile of such rows least. Outputs that lie on the
// grid do so in every row, so their part does not average out.
inline double PoolingWeight(const TrendBudget& keys, const ChannelTrend& all) {
  const WeightErrors& weights = keys.weights.front();
  const ChannelScatter& channels = all.channels;
  const double on_grid =
      std::pow(DeviationOverGrid(channels.places[1]), 2.0) - 3 * channels.variance;
  const double biased = keys.below + weights.below + keys.weights.back().above +
                        kDeviations * std::sqrt(std::max(on_grid, 0.0));
  const double tied = DeviationOverPhases(weights.replays);
  const double variance =
      std::max(weights.variance, tied * tied) + keys.scores_variance + channels.variance;
  return all.signal / (biased * biased + kDeviations * kDeviations * variance / kTileRows);
}

// Completes `budget`, which holds the keys' part, and weights it for adding: a row that the
// contract says little about counts little. One that it says nothing about is all zeros.
template <typename Row, typename Probe>
void FinishTrend(const Row& row, int trend, const Probe& probe, TrendBudget& budget) {
  const ChannelTrend all = WithChannels(row, trend, probe, budget);
  if (Row::Team::Rank() > 0) return;
  const double weight = PoolingWeight(budget, all);
  if (!(weight > 0 && std::isfinite(weight * (all.error + all.below + all.above))))
    return budget.Clear();
  budget.error = all.error;
  budget.signal = all.signal;
  budget.below = all.below;
  budget.above = all.above;
  budget.channels = all.channels;
  budget.Scale(weight);
}

}  // namespace lastbit
