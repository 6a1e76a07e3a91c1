// The two ways in which a kernel is most often slightly wrong: its output or its softmax scale is
// off by a factor. Rounding errors average out along either, over a row and over many rows.
#pragma once

#include <array>
#include <cmath>

#include "verify/ops/attention/budget/formulas/row_size.h"

namespace lastbit {

enum class Trend { kGain, kScale };
inline constexpr int kTrends = 2;

// How an output moves for a small relative change of that factor: o, or do / d ln(sm_scale).
template <typename Row>
double TrendDirection(const Row& row, int trend, int channel) {
  const double out = row.Out(channel);
  if (static_cast<Trend>(trend) == Trend::kGain) return out;
  const double key_share = row.Factors().key_share;
  return key_share * row.At(channel).tilt + (1 - key_share) * row.Sums().mean_tilt * out;
}

// A measured row is tested along probes: sums of its values, made of unit length. Along the trend
// itself a row's strongest keys would be all that counts, and their few roundings would not average
// out. So a key counts by p / (p^2 + tau^2) in place of p: every weight above tau then tells as
// much as the top one. Any direction that the inputs fix is sound; this one only makes the test
// sharper.
inline std::array<float, kTrends> ProbeFactors(const RowAllowances& row, int width, double weight,
                                               double tilt) {
  if (weight < kNegligibleWeight) return {};
  // Below tau, a key's own value is lost among the others', whose overlap with it falls with the
  // width. Rounding the output adds noise too.
  const double noise = row.Types().out_format.UnitRoundoff() / row.Types().weight_roundoff;
  const double share = (8 + 64 * noise * noise) / width;
  const double factor = weight / (1 + weight * weight / (share * row.Sums().squared_weights));
  const double gap = tilt - row.Factors().key_share * row.Sums().mean_tilt;
  return {static_cast<float>(factor), static_cast<float>(factor * gap)};
}

// The mean error that a weight may have and still count as rounded to nearest: TF32's, which a
// cubic exp2 also stays under. Rounding itself has a mean error under u_w^2 / 4, since the grid
// grows coarser at each power of two. But if the top weight is rounded, then every split's is, and
// all alike; and every key may be a split of its own.
inline double WeightBias(const Precision& precision) {
  const double u = precision.weight_roundoff;
  return (precision.rounds_top_weight ? u : std::min(u, 0x1p-11)) + u * u / 4 +
         precision.weight_truncation;
}

// Where within an ulp a number lies is known to a sixteenth.
inline constexpr int kGridPlaces = 16;

// Sums over rows, each with its weight, of the error e along a direction w.
struct TrendFit {
  double error = 0;   // sum w e
  double signal = 0;  // sum w^2, so that error / signal is the fitted factor less 1.
  double noise = 0;   // sum (w e)^2
  double least = 0;   // A bias that the contract always allows.

  void Add(const TrendFit& other) {
    error += other.error;
    signal += other.signal;
    noise += other.noise;
    least += other.least;
  }

  // Whether the error leans one way more than chance would make it. Only then is its allowance,
  // which is costly, worked out. Chance passes this once in a million times.
  bool Leans() const { return std::fabs(error) > least && error * error > 25 * noise; }
};

using TrendFits = std::array<TrendFit, kTrends>;

inline void AddFits(const TrendFits& fits, TrendFits& sums) {
  for (int i = 0; i < kTrends; ++i) sums[i].Add(fits[i]);
}

struct RowTrends {
  double weight = 0;  // 1 / (|o|^2 times the usual relative error); 0 for a row that is left out.
  TrendFits fits;
  bool zeros_lean = false;  // An output of zeros would lean.
};

// The weight depends on the inputs alone.
template <typename Row>
RowTrends FitTrends(const Row& row) {
  using Team = typename Row::Team;
  if (row.Factors().exact) return {};
  const int width = row.Width();
  RowTrends trends;
  double variance = 0;
  double fourth_powers = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double out = row.Out(channel);
    const double least = row.Types().out_format.HalfUlp(out) / kGridPlaces;
    variance += WeightVariance(row, row.At(channel).magnitude) + OutputVariance(row, out);
    fourth_powers += out * out * (out * out);
    for (int trend = 0; trend < kTrends; ++trend) {
      const double direction = TrendDirection(row, trend, channel);
      const double along = direction * row.Error(channel);
      trends.fits[trend].Add(
          {along, direction * direction, along * along, std::fabs(direction) * least});
    }
  }

  Team::Sum(trends.fits, variance, fourth_powers);

  // Rows that the contract says little about must not drown the others.
  const double size = trends.fits.front().signal;
  const double u = row.Types().weight_roundoff;
  const double scores = row.Sums().totals.score_error / kDeviations;
  const double slack = row.Factors().gain / row.Factors().key_share;
  const double usual = slack * std::sqrt(variance / size / width +
                                         u * u * row.Sums().squared_weights / 3 + scores * scores);
  trends.weight = 1 / (size * usual);
  if (!std::isnormal(trends.weight * trends.weight) ||
      !std::isfinite(trends.fits.front().noise + trends.fits.back().noise))
    return {};
  for (TrendFit& fit : trends.fits) fit.least += WeightBias(row.Types()) * fit.signal;
  trends.zeros_lean = TrendFit{size, size, fourth_powers, trends.fits.front().least}.Leans();
  for (TrendFit& fit : trends.fits) {
    fit = {fit.error * trends.weight, fit.signal * trends.weight,
           fit.noise * trends.weight * trends.weight, fit.least * trends.weight};
  }
  return trends;
}

}  // namespace lastbit
