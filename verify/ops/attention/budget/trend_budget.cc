#include "verify/ops/attention/budget/trend_budget.h"

#include <algorithm>
#include <cmath>

#include "verify/ops/attention/budget/key_trends.h"

namespace lastbit {

// Student's test: with n independent errors, a sum exceeds sqrt(n (e^(z^2 / n) - 1)) of the
// deviations that they themselves show as rarely as it exceeds z true ones. Errors that tie show
// nothing, so the share of the channels that ties beyond chance keeps the contract's figure.
double ChannelScatter::Deviation() const {
  const double tied = std::max(DeviationOverGrid(places[0]), DeviationOverGrid(places[1]));
  const double exponent = kDeviations * kDeviations * (fourth_powers / squares / squares);
  const double shown = unexplained * std::expm1(exponent) / exponent;
  const double independent = std::sqrt(variance + Smaller(shown, other_variance));
  const double beyond_chance = std::sqrt(Larger(tied * tied - kDeviations * variance, 0.0));
  return Larger(tied + Larger(beyond_chance * other_amplitude / amplitude, 0.0), independent);
}

double TrendBudget::Allowance(double sign) const {
  const Scatter own_errors = {channels.worst, channels.Deviation()};
  double sampled = 0;
  for (const double sample : score_samples) sampled += sample * sample;
  const Scatter scores = {scores_worst, std::sqrt(Larger(sampled, scores_variance))};
  double furthest = 0;
  for (const WeightErrors& own : weights) {
    const Scatter rounding = {own.worst,
                              Larger(DeviationOverPhases(own.replays), std::sqrt(own.variance))};
    const double apart = Reach(rounding, own_errors) + Reach(scores);
    const Scatter others = {scores.worst + channels.worst,
                            std::hypot(scores.deviation, own_errors.deviation)};
    const double reach =
        (sign > 0 ? own.above : own.below) + Smaller(Reach(rounding, others), apart);
    furthest = std::max(furthest, Smaller<double>(reach, INFINITY));
  }
  const double total = (sign > 0 ? above : below) + std::ranges::max(swallowed) + furthest;
  return Smaller<double>(total * (1 + kEvaluationError), INFINITY);
}

std::vector<RowTrendBudgets> TrendBudgetsOf(const TileBudget& budget,
                                            std::span<const double> errors) {
  const TrendProbes probes = ProbesOf(budget);
  std::vector<RowTrendBudgets> rows = KeyTrendBudgets(budget, probes);
  for (int lane = 0; lane < budget.Sums().size; ++lane) {
    if (budget.Factors(lane).exact) continue;
    for (int trend = 0; trend < kTrends; ++trend) {
      const auto probe = [&](int channel) {
        return probes[trend][TileBudget::Index(lane, channel)];
      };
      FinishTrend(budget.Row(lane, {errors}), trend, probe, rows[lane][trend]);
    }
  }
  return rows;
}

}  // namespace lastbit
