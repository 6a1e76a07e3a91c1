#include "verify/ops/attention/traits/weight_fit.h"

#include <complex>
#include <numbers>
#include <numeric>

#include "numerics/convert.h"
#include "verify/ops/attention/traits/sensitivity.h"

namespace lastbit {
namespace {

// A guess at the score that each weight is taken against before it is rounded. It need only be
// right for some of the keys.
struct Pivot {
  enum Kind {
    kTop,         // The row's.
    kForward,     // The running maximum, over tiles of `size`.
    kBackward,    // Likewise, from the last tile.
    kTile,        // The tile's own.
    kSplit,       // That of one of `size` equal splits.
    kFirstTile,   // A maximum that never moves again.
    kZero,        // No maximum at all.
    kNormalized,  // The LSE.
  };
  Kind kind;
  int size = 0;
};

std::vector<Pivot> Pivots() {
  std::vector<Pivot> pivots = {{Pivot::kTop}, {Pivot::kZero}, {Pivot::kNormalized}};
  for (const int tile : {16, 32, 64, 128}) pivots.push_back({Pivot::kForward, tile});
  for (const int tile : {16, 32, 64, 128, 256}) pivots.push_back({Pivot::kTile, tile});
  for (const int splits : {2, 3, 4, 8, 16, 32}) pivots.push_back({Pivot::kSplit, splits});
  pivots.insert(pivots.end(), {{Pivot::kBackward, 64}, {Pivot::kFirstTile, 64}});
  return pivots;
}

// The row's chosen weights as the kernel would hold them, before any scale.
std::vector<float> AgainstPivot(const RowResponse& row, const Pivot& pivot) {
  const std::vector<double>& all = row.all_weights;
  size_t run = pivot.size > 0 ? pivot.size : all.size();
  if (pivot.kind == Pivot::kSplit) run = (all.size() + pivot.size - 1) / pivot.size;
  std::vector<double> tops((all.size() + run - 1) / run);
  for (size_t i = 0; i < all.size(); ++i) tops[i / run] = Larger(all[i], tops[i / run]);
  const auto larger = [](double a, double b) { return Larger(a, b); };
  if (pivot.kind == Pivot::kForward)
    std::partial_sum(tops.begin(), tops.end(), tops.begin(), larger);
  if (pivot.kind == Pivot::kBackward) {
    std::partial_sum(tops.rbegin(), tops.rend(), tops.rbegin(), larger);
  }
  if (pivot.kind == Pivot::kFirstTile) std::ranges::fill(tops, double{tops.front()});
  if (pivot.kind == Pivot::kZero) tops = {std::exp(-row.top_score)};
  if (pivot.kind == Pivot::kNormalized) tops = {std::accumulate(all.begin(), all.end(), 0.0)};
  std::vector<float> weights;
  for (const int64_t at : row.positions)
    weights.push_back(static_cast<float>(all[at] / tops[at / run]));
  return weights;
}

// Rows, with their weights against one pivot.
class PivotedRows {
 public:
  // `temperature` multiplies the scores.
  PivotedRows(std::span<const RowResponse> rows, const Pivot& pivot, float temperature = 1)
      : rows_(rows) {
    for (const RowResponse& row : rows) {
      weights_.push_back(AgainstPivot(row, pivot));
      if (temperature == 1) continue;
      for (float& weight : weights_.back()) weight = std::pow(weight, temperature);
    }
  }

  Correlation OfRounding(const WeightRoundingFit& rounding, double scale) const {
    std::vector<float> rounded;
    return Correlate([&](const std::vector<float>& weights, std::vector<double>& pattern) {
      rounded = weights;
      for (float& weight : rounded) weight *= static_cast<float>(scale);
      RoundArray(rounded, rounding.format, rounding.mode, Overflow::kSaturate);
      for (size_t i = 0; i < weights.size(); ++i)
        pattern[i] = rounded[i] / (weights[i] * scale) - 1;
    });
  }

  // The amplitude of the first few harmonics in log2 of the weight, or 0 if they could be chance.
  double PeriodicError() const {
    constexpr int kHarmonics = 3;
    double amplitude = 0;
    double explained = 0;
    for (int harmonic = 1; harmonic <= kHarmonics; ++harmonic) {
      const auto at_phase = [&](float phase) {
        return Correlate([&](const std::vector<float>& weights, std::vector<double>& pattern) {
          const float turn = 2 * std::numbers::pi_v<float> * static_cast<float>(harmonic);
          for (size_t i = 0; i < weights.size(); ++i) {
            pattern[i] = std::cos(turn * std::log2(weights[i]) + phase);
          }
        });
      };
      const Correlation one = at_phase(0);
      const Correlation other = at_phase(std::numbers::pi_v<float> / 2);
      if (std::hypot(one.Deviations(), other.Deviations()) < 7) continue;
      amplitude += std::hypot(one.Slope(), other.Slope());
      explained += one.Explained() + other.Explained();
    }
    // Unlike a rounding, a harmonic is smooth, so a few wrong keys can lean toward it in every row.
    // They leave nearly all of the error unexplained.
    constexpr double kLeastExplained = 0.1;
    double energy = 0;
    for (const RowResponse& row : rows_) energy += row.energy;
    return explained > kLeastExplained * energy ? amplitude : 0;
  }

 private:
  template <typename MakePattern>
  Correlation Correlate(const MakePattern& make_pattern) const {
    Correlation correlation;
    std::vector<double> pattern;
    for (size_t i = 0; i < rows_.size(); ++i) {
      pattern.resize(weights_[i].size());
      make_pattern(weights_[i], pattern);
      rows_[i].Correlate(pattern, weights_[i], correlation);
    }
    return correlation;
  }

  std::span<const RowResponse> rows_;
  std::vector<std::vector<float>> weights_;
};

// An error several times the pattern has some other cause that happens to resemble it.
bool Describes(const Correlation& correlation) {
  return correlation.IsSignificant() && correlation.Slope() < 2;
}

struct RoundingGuess {
  WeightRoundingFit rounding;
  double scale = 1;  // Only its significand matters to a normal weight.
  Pivot pivot = {Pivot::kTop};
};

// A softmax scale that is a little off moves fp8 weights by about half an ulp, so that rounding
// them to nearest looks like truncating the right ones. Returns such a rounding if it beats
// `deviations`.
std::optional<RoundingGuess> NearestUnderWrongScale(std::span<const RowResponse> heavy,
                                                    const RoundingGuess& guess, double deviations) {
  std::optional<RoundingGuess> best;
  const WeightRoundingFit nearest = {guess.rounding.format, Rounding::kNearestEven};
  for (const Pivot& pivot : {guess.pivot, Pivot{Pivot::kTop}, Pivot{Pivot::kForward, 64}}) {
    for (int step = -8; step <= 8; ++step) {
      const PivotedRows rows(heavy, pivot, 1 + static_cast<float>(step) / 200);
      for (const double scale : {256, 448, 240}) {
        const double own = rows.OfRounding(nearest, scale).Deviations();
        if (own <= deviations) continue;
        deviations = own;
        best = {nearest, scale, pivot};
      }
    }
  }
  return best;
}

// e5m2 is here so that it is not taken for truncated e4m3, which it resembles.
std::optional<RoundingGuess> BestRounding(std::span<const RowResponse> heavy) {
  const std::vector<std::pair<Format, double>> types = {{kBf16, 1},   {kFp16, 1},   {kE4m3, 256},
                                                        {kE4m3, 448}, {kE4m3, 240}, {kE5m2, 1}};
  std::optional<RoundingGuess> best;
  double most = 0;
  // Designed rows share their scores, so any mistake in those can lean toward a coarse rounding in
  // every row. It leaves nearly all of the error unexplained.
  constexpr double kLeastExplainedByFp8 = 0.05;
  double energy = 0;
  for (const RowResponse& row : heavy) energy += row.energy;
  for (const Pivot& pivot : Pivots()) {
    const PivotedRows rows(heavy, pivot);
    for (const auto& [format, scale] : types) {
      // fp8 weights near 1 / keys underflow, which no contract allows.
      if (format.Bits() == 8 && pivot.kind == Pivot::kNormalized) continue;
      for (const Rounding mode : {Rounding::kNearestEven, Rounding::kTowardZero}) {
        const Correlation correlation = rows.OfRounding({format, mode}, scale);
        if (!Describes(correlation) || correlation.Deviations() <= most) continue;
        if (format.Bits() == 8 && correlation.Explained() < kLeastExplainedByFp8 * energy) continue;
        most = correlation.Deviations();
        best = {{format, mode}, scale, pivot};
      }
    }
  }
  if (best && best->rounding.format == kE4m3 && best->rounding.mode == Rounding::kTowardZero)
    return NearestUnderWrongScale(heavy, *best, most).value_or(*best);
  return best;
}

// Nothing unless the rows tell that scale from the next.
std::optional<double> BestTopWeight(std::span<const RowResponse> all, const RoundingGuess& guess) {
  const bool is_fp8 = guess.rounding.format.Bits() == 8;
  const double largest = is_fp8 ? guess.scale : 0x1p15;
  const int steps = is_fp8 ? 16 : 38;
  constexpr double kLeastUnderflowSlope = 0.25;
  std::optional<double> best;
  double most = 0;
  for (const Pivot& pivot : {guess.pivot, Pivot{Pivot::kTop}}) {
    const PivotedRows rows(all, pivot);
    for (int step = 0; step <= steps; ++step) {
      const double scale = largest * Pow2(-step);
      const Correlation correlation = rows.OfRounding(guess.rounding, scale);
      // Underflow takes all of a weight, so a fault that only tilts the small weights has a low
      // slope.
      if (correlation.Slope() < kLeastUnderflowSlope) continue;
      // Where no weight is small, every scale fits alike.
      if (!Describes(correlation) || correlation.Explained() <= 1.01 * most) continue;
      most = correlation.Explained();
      best = scale;
    }
  }
  // To lose weights even larger than those that fp16 flushes is a fault, and no shortcut.
  constexpr double kLeastTopWeight = 0x1p-12;
  if (best < kLeastTopWeight) return std::nullopt;
  if (best != largest) return best;
  const PivotedRows rows(all, guess.pivot);
  const Correlation halved = rows.OfRounding(guess.rounding, largest / 2);
  return halved.Slope() <= 0 || halved.Explained() < 0.99 * most ? best : std::nullopt;
}

}  // namespace

WeightFit FitWeights(std::span<const SampledCall> calls, const Format& promised) {
  using Keys = TileSensitivity::Keys;
  std::vector<RowResponse> heavy;
  std::vector<RowResponse> all;
  Correlation truncation;
  for (const SampledCall& call : calls) {
    for (const TileErrors& tile : call.Tiles()) {
      const TileSensitivity sensitivity(tile, Keys::kHeavy);
      sensitivity.CorrelateTruncation(truncation);
      std::ranges::move(sensitivity.Rows(), std::back_inserter(heavy));
      std::ranges::move(TileSensitivity(tile, Keys::kAll).Rows(), std::back_inserter(all));
    }
  }
  WeightFit fit;
  // Truncated partials add to the slope.
  fit.truncates_output =
      truncation.IsSignificant() && truncation.Slope() > 0.3 && truncation.Slope() < 4;

  const std::optional<RoundingGuess> guess = BestRounding(heavy);
  if (guess) fit.rounding = guess->rounding;
  // A maximum that is not a whole number of octaves above the top score hides the rounding, but not
  // the underflow.
  const RoundingGuess assumed =
      guess.value_or(RoundingGuess{{promised.Bits() == 8 ? kE4m3 : kFp16, Rounding::kNearestEven},
                                   promised.Bits() == 8 ? 256.0 : 1});
  if (assumed.rounding.format == kFp16 || assumed.rounding.format == kE4m3) {
    fit.top_weight = BestTopWeight(all, assumed);
  }
  for (const Pivot& pivot : {Pivot{Pivot::kTop}, Pivot{Pivot::kZero}, Pivot{Pivot::kForward, 64},
                             Pivot{Pivot::kTile, 64}, Pivot{Pivot::kSplit, 4}, assumed.pivot}) {
    fit.exp_error = std::max(fit.exp_error, PivotedRows(heavy, pivot).PeriodicError());
  }
  return fit;
}

}  // namespace lastbit
