#include "verify/ops/attention/budget/mean_range.h"

#include <cmath>

namespace lastbit {
namespace {

// The most that all the keys which are left out can weigh.
constexpr double kStrayShare = 0x1p-20;

// What the errors of the exponents leave known of a row's weights.
struct PossibleWeights {
  std::vector<int64_t> positions;  // Of the keys that may have weight.
  double seen = 0;                 // Keys.
  double least_lse = -INFINITY;
  double most_lse = -INFINITY;
};

PossibleWeights PossibleWeightsOf(const TileOracle& oracle, std::span<const float> exponents,
                                  int lane) {
  PossibleWeights possible;
  std::vector<double> highest(oracle.Tile().length, -INFINITY);
  double surest = -INFINITY;
  for (int64_t position = 0; position < oracle.Tile().length; ++position) {
    const double score = oracle.ScoresAt(position).scores[lane];
    if (score == -INFINITY) continue;
    const double error = exponents[position * kTileRows + lane] * (1 + kEvaluationError);
    highest[position] = score + error;
    surest = std::max(surest, score - error);
    possible.least_lse = LogAddExp(possible.least_lse, score - error);
    possible.most_lse = LogAddExp(possible.most_lse, score + error);
    ++possible.seen;
  }
  const double least = surest + std::log(kStrayShare / possible.seen);
  for (int64_t position = 0; position < std::ssize(highest); ++position) {
    if (highest[position] > least) possible.positions.push_back(position);
  }
  return possible;
}

struct WeightTotal {
  double low;
  double high;
};

WeightTotal WeightTotalOf(const TileBudget& budget, int lane, const PossibleWeights& possible) {
  const Precision& precision = budget.Types();
  const double u = precision.weight_roundoff + precision.weight_truncation;
  // The maximum, as a share of the denominator. A score and the maximum are scaled apart, so even
  // the top weight may be below 1.
  const double headroom = std::exp2(precision.max_headroom);
  const double known = std::exp(budget.Sums().rows[lane].top - possible.least_lse);
  const double top = (precision.normalizes_weights ? headroom : std::min(known, headroom)) *
                     std::exp(3 * kU32 * budget.Row(lane).Magnitude());
  const double underflow =
      possible.seen * precision.weight_normal * top * (precision.flushes_weights ? 1 : u);
  const double sink = budget.Oracle().Sink(lane);
  const double sink_error = budget.Row(lane).SinkExponentError();
  return {
      (1 - u) / (1 + std::exp(sink + sink_error - possible.least_lse)) - underflow - kStrayShare,
      (1 + u) / (1 + std::exp(sink - sink_error - possible.most_lse)) + underflow};
}

// The errors after the weights: the shares by which a term can shrink and grow, and an amount in
// each channel.
struct LateErrors {
  double shrinking;
  double growing;
  double fixed;
};

LateErrors LateErrorsOf(const TileBudget& budget, int lane) {
  const Precision& precision = budget.Types();

  const RowArithmetic& row = budget.Sums().rows[lane].arithmetic;
  const double roundings =
      (precision.output_roundings + precision.merge_levels) * (precision.truncates_output ? 2 : 1);
  const double accumulation = row.value_chain + row.value_once + row.unshared;
  const double sum = accumulation + row.denominator + budget.Factors(lane).common +
                     roundings * precision.out_format.UnitRoundoff() + kEvaluationError;
  const double largest = budget.Sums().largest_value;
  const double value_normal = precision.value_normal.Given(largest);
  const double lift =
      precision.weight_normal * std::exp2(precision.max_headroom) * (largest + value_normal) +
      value_normal;
  const double growth = 1 / std::max(1 - sum, 0.0);
  return {sum, growth - 1,
          growth * (accumulation * lift + 2 * kStrayShare * largest + 2 * precision.flush_below +
                    budget.Factors(lane).floor + 2 * roundings * precision.out_format.HalfUlp(0))};
}

// The least and the greatest g of the keys, each with its errors.
struct Extremes {
  double least = INFINITY;
  double most = -INFINITY;

  // `size` is the sum of the magnitudes of g's terms.
  void Add(double g, double size, const LateErrors& late) {
    const double above = (size + g) / 2;
    const double below = (size - g) / 2;
    least = std::min(least, g - late.shrinking * above - late.growing * below);
    most = std::max(most, g + late.growing * above + late.shrinking * below);
  }
  double Lowest(const WeightTotal& total) const {
    return least * (least > 0 ? total.low : total.high);
  }
  double Highest(const WeightTotal& total) const {
    return most * (most > 0 ? total.high : total.low);
  }
};

// Whether the reference, moved by one channel, lies outside by at least half of what it moved.
bool SeesMovedChannels(std::span<const Bracket> channels) {
  double moved = 0;
  double outside = 0;
  for (size_t i = 0; i < channels.size(); ++i) {
    const double other = channels[(i + 1) % channels.size()].reference;
    moved += std::pow(other - channels[i].reference, 2);
    outside +=
        std::pow(std::max({other - channels[i].highest, channels[i].lowest - other, 0.0}), 2);
  }
  return 4 * outside >= moved;
}

}  // namespace

std::vector<float> ExponentErrorsOf(const TileBudget& budget) {
  std::vector<float> exponents(budget.Oracle().Tile().length * kTileRows);
  ForEachBlock(0, budget.Oracle().Tile().length, [&](int64_t first, int count) {
    KeyBlock keys;
    KeyTotals unused;
    budget.Keys().Evaluate(first, count, keys, unused);
    std::copy_n(keys.exponent, count * kTileRows, &exponents[first * kTileRows]);
  });
  return exponents;
}

MeanRange MeanRangeOf(const TileBudget& budget, std::span<const float> exponents,
                      Dequantization form, int lane, std::span<const float> out) {
  const AttentionProblem& problem = budget.Oracle().Problem();
  // A weight that takes on its value's scale underflows sooner than eta allows for.
  if (budget.Types().scale_for_each_value) return {};
  const PossibleWeights possible = PossibleWeightsOf(budget.Oracle(), exponents, lane);
  const WeightTotal total = WeightTotalOf(budget, lane, possible);
  const LateErrors late = LateErrorsOf(budget, lane);
  if (!(total.low > late.shrinking)) return {};

  std::vector<float> value(out.size());
  const auto read = [&](int64_t position) {
    problem.values.ReadOperands(KeyRow(problem, budget.Oracle().Tile(), position), form,
                                problem.query_format, value);
  };
  std::vector<double> direction(out.size());
  std::vector<Extremes> channels(out.size());
  for (const int64_t position : possible.positions) {
    read(position);
    double squares = 0;
    for (const double element : value) squares += element * element;
    if (squares == 0) return {};
    for (size_t i = 0; i < value.size(); ++i) {
      direction[i] += value[i] / squares;
      channels[i].Add(value[i], std::fabs(value[i]), late);
    }
  }
  Extremes along;
  for (const int64_t position : possible.positions) {
    read(position);
    double g = 0;
    double size = 0;
    for (size_t i = 0; i < value.size(); ++i) {
      g += direction[i] * value[i];
      size += std::fabs(direction[i] * value[i]);
    }
    along.Add(g, size, late);
  }

  MeanRange range;
  double kernel = 0;
  double reference = 0;
  double fixed = 0;
  for (int i = 0; i < std::ssize(out); ++i) {
    range.channels.push_back({out[i], budget.Reference(lane, i),
                              channels[i].Lowest(total) - late.fixed,
                              channels[i].Highest(total) + late.fixed});
    kernel += direction[i] * out[i];
    reference += direction[i] * budget.Reference(lane, i);
    fixed += std::fabs(direction[i]) * late.fixed;
  }
  if (!std::isfinite(kernel)) return {};  // An overflow that the test of each element allowed.
  if (!(reference > 0)) return range;
  range.gain = {kernel / reference, 1, (along.Lowest(total) - fixed) / reference,
                (along.Highest(total) + fixed) / reference};
  range.decides = range.gain.lowest > 0 && SeesMovedChannels(range.channels);
  return range;
}

}  // namespace lastbit
