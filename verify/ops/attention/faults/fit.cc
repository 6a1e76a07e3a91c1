#include "verify/ops/attention/faults/fit.h"

#include <algorithm>
#include <cmath>

namespace lastbit {
namespace {

// These only rank guesses. No verdict depends on them.
constexpr double kFar = 1e4;             // In noise units: as unlike as NaN and a number.
constexpr double kGross = 2;             // In noise units.
constexpr double kFloor = 0.01;          // Smaller distances count alike.
constexpr double kLeftOver = 0.15;       // Of a gross error, what an explanation may leave.
constexpr double kLeastGain = 0.25;      // The mean log of the factor that it must cut errors by.
constexpr int kRowsPerMiss = 8;          // One failing row in so many may stay unexplained.
constexpr double kPartialPenalty = 100;  // Puts a partial explanation behind all complete ones.

double Length(std::span<const float> row) {
  double squares = 0;
  for (const double x : row) squares += std::isfinite(x) ? x * x : 0;
  return std::sqrt(squares);
}

// Which number that is not finite a broken row ends with depends on details, so all count alike.
double RowDistance(std::span<const float> a, std::span<const float> b) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a[i]) != std::isfinite(b[i])) return INFINITY;
    const double difference = std::isfinite(a[i]) ? double{a[i]} - b[i] : 0;
    squares += difference * difference;
  }
  return std::sqrt(squares);
}

// Either infinity marks an empty row.
double LseDistance(float a, float b) {
  if (std::isfinite(a) && std::isfinite(b)) return std::fabs(double{a} - b);
  return std::isnan(a) == std::isnan(b) && std::isinf(a) == std::isinf(b) ? 0 : INFINITY;
}

}  // namespace

ObservedTile::ObservedTile(const CallContext& context, const StoredOutputs& stored,
                           const Contract& contract, const RowTile& rows,
                           std::span<const float> row_ratios)
    : tile(rows), lse_format(stored.lse_format) {
  const AttentionProblem& problem = context.problem;
  const size_t width = problem.value_width;
  const double of_weights = PromisedWeightFormat(contract, problem).UnitRoundoff();
  const double of_scores = problem.query_format.Bits() == 8 ? 0x1p-12 : 0x1p-20;
  const Format& stored_as = problem.fp8_out ? problem.fp8_out->format : problem.out_format;
  const double relative_noise = 1.5 * std::max(of_weights, stored_as.UnitRoundoff());
  outputs.out.resize(tile.size * width);
  for (int lane = 0; lane < tile.size; ++lane) {
    const std::span<float> row = std::span(outputs.out).subspan(lane * width, width);
    stored.out.ReadElements(tile.rows[lane], row);
    failed[lane] = row_ratios[tile.rows[lane]] > 1;
    const float lse = stored.lse.empty() ? 0 : stored.lse[tile.rows[lane]];
    if (!stored.lse.empty()) outputs.lse.push_back(lse);
    const double size = std::isfinite(lse) ? std::fabs(lse) : 0;
    const double from_scores = std::min(of_scores * (size + 16), 0.25);
    out_noise[lane] = (relative_noise + from_scores) * Length(row) +
                      problem.out_format.HalfUlp(0) * std::sqrt(width);
    lse_noise[lane] = of_scores * (size + 16) + 2 * lse_format.HalfUlp(size) +
                      (contract.rounded_denominator ? of_weights / 2 : 0);
  }
}

void Fit::Tally::Add(bool failed, double faulty, double correct, double size) {
  faulty = std::min(faulty, kFar);
  correct = std::min(correct, kFar);
  if (!failed) {
    contradicted += faulty > 2 * correct + 1 ? 1 : 0;
    return;
  }
  if (faulty > 1) ++(faulty > kLeftOver * std::min(correct, size) ? unexplained : loose);
  log_distance += std::log(faulty + kFloor);
  log_gain += std::log((correct + kFloor) / (faulty + kFloor));
}

void Fit::Add(const ObservedTile& observed, const AttentionOutputs& faulty,
              const AttentionOutputs& correct) {
  const size_t width = faulty.out.size() / observed.tile.size;
  for (int lane = 0; lane < observed.tile.size; ++lane) {
    const auto row_of = [&](const AttentionOutputs& outputs) {
      return std::span(outputs.out).subspan(lane * width, width);
    };
    const bool failed = observed.failed[lane];
    const std::span<const float> row = row_of(observed.outputs);
    const double distance = RowDistance(row, row_of(faulty));
    const double noise = observed.out_noise[lane];
    const double error = RowDistance(row, row_of(correct)) / noise;
    out_.Add(failed, distance / noise, error, Length(row) / noise);
    gross_ = gross_ || (failed && error > kGross);
    exact_ = exact_ && distance == 0;
    failing_rows_ += failed ? 1 : 0;
    has_numbers_ = has_numbers_ || (failed && Length(row) > 0);
    has_only_zeros_ = has_only_zeros_ && (!failed || std::ranges::count(row, 0) == std::ssize(row));
    if (observed.outputs.lse.empty()) continue;

    const auto distance_of = [&](const AttentionOutputs& outputs) {
      const float stored = RoundTo(outputs.lse[lane], observed.lse_format, Rounding::kNearestEven,
                                   Overflow::kNonFinite);
      return LseDistance(observed.outputs.lse[lane], stored) / observed.lse_noise[lane];
    };
    // An LSE is a logarithm, so 1 is to it what a row's own length is to the row.
    lse_.Add(failed, distance_of(faulty), distance_of(correct), 1 / observed.lse_noise[lane]);
    exact_ = exact_ && distance_of(faulty) == 0;
    gross_ = gross_ || (failed && distance_of(correct) > kGross);
  }
}

bool Fit::Explains(const Tally& tally) const {
  return tally.unexplained <= failing_rows_ / kRowsPerMiss;
}

bool Fit::IsMuchNearer() const { return out_.log_gain + lse_.log_gain >= failing_rows_; }

bool Fit::IsContradicted() const { return out_.contradicted + lse_.contradicted > 0; }

std::optional<double> Fit::Score() const {
  const bool with_lse = Explains(lse_);
  const double gain = out_.log_gain + (with_lse ? lse_.log_gain : 0);
  if (!Explains(out_) || failing_rows_ == 0 || gain < kLeastGain * failing_rows_)
    return std::nullopt;
  const int misses = out_.unexplained + lse_.unexplained;
  const int flaws = (IsContradicted() ? 1 : 0) + (misses > 0 ? 1 : 0) + (with_lse ? 0 : 2);
  // Many faults give NaN or zeros, so those count only if they are in exactly the right places.
  if (flaws > 0 && !has_numbers_) return std::nullopt;
  return kPartialPenalty * flaws +
         (out_.log_distance + lse_.log_distance + 10 * misses) / failing_rows_ - (exact_ ? 1 : 0);
}

bool Fit::IsComplete() const {
  return Score() && !IsContradicted() &&
         out_.unexplained + out_.loose + lse_.unexplained + lse_.loose == 0;
}

std::string Fit::Evidence() const {
  if (!Explains(lse_)) return "explains the outputs of the failing rows, but not their LSE";
  if (IsContradicted()) {
    return "explains the failing rows, but would spoil others too: the kernel may have it only "
           "under some condition";
  }
  if (!has_numbers_) return "puts NaN or zeros in the same places, as other faults may";
  if (exact_) return "gives the kernel's output bit for bit";
  if (IsWithinNoise())
    return "comes closer to the kernel's output, whose error is too small to be sure";
  return IsComplete() ? "gives the kernel's output to within rounding noise"
                      : "explains most of the error";
}

}  // namespace lastbit
