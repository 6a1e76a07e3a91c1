// The tight tier's test of a whole row's error: is it longer than rounding can make it?
// Errors that are not finite are left to the test of each element.
#pragma once

#include <algorithm>
#include <cmath>

#include "verify/ops/attention/budget/formulas/allowances.h"
#include "verify/ops/attention/budget/formulas/key_errors.h"
#include "verify/ops/attention/budget/formulas/projection.h"
#include "verify/ops/attention/budget/formulas/ties.h"

namespace lastbit {

// Keeps a projected value inside fp32.
inline constexpr double kLargestComponent = 0x1p60;

// A row whose variance is under this many times the usual cannot have every rounding at its worst,
// which is three times.
inline constexpr double kNoisyVariance = 1.5;

// Measuring a tile this short costs little.
inline constexpr int64_t kShortTile = 256;

// The variances that rounding usually gives one element, if no roundings tie.
inline double WeightVariance(const RowAllowances& row, double magnitude) {
  const double weights = row.Types().weight_roundoff * row.Factors().key_share * magnitude;
  return weights * weights * row.Sums().squared_weights / 3;
}

inline double OutputVariance(const RowAllowances& row, double reference) {
  const double output = row.Types().out_format.HalfUlp(reference);
  const int partials = row.Sums().arithmetic.partial_roundoff > 0 ? 1 : 0;
  return output * output * (row.Types().output_roundings + partials) / 3;
}

inline bool IsComparable(double error, double allowance) {
  return std::isfinite(error) && std::isfinite(allowance) && allowance > 0;
}

// Whether the row errs so much more than usual that the test is worth its cost.
template <typename Row>
bool IsNoisy(const Row& row, int64_t tile_length) {
  using Team = typename Row::Team;
  // The weights' errors lie along the values. Where few keys count, the test therefore sees other
  // noise well below theirs, unless the output's own rounding hides it.
  const bool looks_closer = row.Types().out_format == kFp32 || tile_length <= kShortTile;
  const double hidden = 3 / (row.Width() * row.Sums().squared_weights);
  const double weights_share = looks_closer ? Smaller(hidden, 1.0) : 1;
  double excess = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double error = row.Error(channel);
    const double allowance = row.Allowance(channel);
    if (!IsComparable(error, allowance)) continue;
    const double usual = weights_share * WeightVariance(row, row.At(channel).magnitude) +
                         OutputVariance(row, row.Out(channel));
    excess += (error * error - kNoisyVariance * usual) / (allowance * allowance);
  }
  Team::Sum(excess);
  return excess > 0;
}

// The row's error is projected on w = error / allowance^2. Channels are thus measured in their own
// allowances, so that large ones do not drown the rest.
inline double SizeDirection(double error, double allowance) {
  if (!IsComparable(error, allowance)) return 0;
  const double unit = 1 / allowance;
  return std::clamp(error * unit * unit, -kLargestComponent, kLargestComponent);
}

// Along any w, even one chosen after seeing the error, a key contributes at most
//
//   c |g - g of the reference|  +  (u_w (p + c) + x) h
inline float KeySize(KeyError key, Projected g, float u, float summed) {
  const float rounded = u * (key.weight + key.shift) + key.underflow;
  return key.shift * g.CentredSize() + rounded * g.Size(summed);
}

struct SizeTest {
  double error = 0;
  double allowance = 0;
};

// Errors that arise in one channel count by |w| times their bound, or, where they are independent,
// by the length of their whole vector.
//
// The direction depends on the errors, so it is the length of the independent ones that is bounded:
// by sqrt(sum sigma^2) + z sqrt(the largest tie class's sum sigma^2) (Hsu, Kakade and Zhang, 2012).
// Output roundings stay at their worst, since every output may lie halfway between two numbers.
//
// The row is measured. `keys` is the sum of KeySize, and `reference_size` that of its Centres.
template <typename Row, typename Component, typename Classes>
SizeTest TestSize(const Row& row, const Component& direction, double keys, double reference_size,
                  Classes& classes) {
  using Team = typename Row::Team;
  const RowFactors& factors = row.Factors();
  const Format& format = row.Types().out_format;
  // The factor on a whole row also scales its errors; and projections are computed in fp32.
  const double per_allowance = factors.common + kEvaluationError;
  SizeTest sums;
  double worst = 0;
  double squared_length = 0;
  double variance = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double component = direction(channel);
    if (component == 0) continue;
    const double reference = row.Out(channel);
    const double allowance = row.Allowance(channel);
    const ChannelErrors own =
        row.ErrorsOfChannel(row.At(channel), std::fabs(reference) + allowance);
    const double length = std::fabs(component);
    sums.error += component * row.Error(channel);
    sums.allowance += length * ((component > 0 ? own.above : own.below) + own.output_rounding +
                                per_allowance * allowance);

    worst += length * (own.partial_total + kDeviations * own.accumulation);
    const double deviation =
        (kUniformDeviation * own.partial_spread + own.accumulation) / allowance;
    // Subnormal outputs share one grid, so their significands say nothing of ties.
    classes.Add(std::fabs(reference) < format.MinNormal() ? 0 : TieClass(reference, format),
                deviation * deviation);
    variance += deviation * deviation;
    squared_length += (length * allowance) * (length * allowance);
  }
  Team::Sum(sums, worst, squared_length, variance);
  const double longest = std::sqrt(variance) + kDeviations * std::sqrt(classes.Take().largest);
  sums.allowance += Smaller(std::sqrt(squared_length) * longest, worst);

  const double scaling = factors.gain * factors.sum_error + factors.sink_error + factors.common;
  const double allowance = factors.gain * keys + sums.allowance + scaling * reference_size;
  return {sums.error, Smaller<double>(allowance * (1 + kEvaluationError), INFINITY)};
}

}  // namespace lastbit
