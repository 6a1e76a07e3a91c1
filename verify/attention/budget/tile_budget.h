// The reference and the allowances of one tile of rows. docs/budgets.md derives them.
#pragma once

#include <optional>

#include "verify/attention/budget/value_sums.h"
#include "verify/tier.h"

namespace lastbit {

enum class Term {
  kScores,
  kScale,
  kExp,
  kWeightRounding,
  kWeightUnderflow,
  kValueAccumulation,
  kDenominator,
  kPartials,
  kMerge,
  kSink,
  kOutputRounding,
};
constexpr auto NamesOf(Term) {
  return Names("score accumulation", "scale", "exp and rescaling", "weight rounding",
               "weight underflow", "value accumulation", "denominator", "partials", "merge", "sink",
               "output rounding");
}

// An allowance, term by term.
struct Terms {
  std::array<double, NamesOf(Term{}).size()> values = {};

  double& operator[](Term term) { return values[static_cast<size_t>(term)]; }
  double operator[](Term term) const { return values[static_cast<size_t>(term)]; }
  // Infinite if the contract allows anything.
  double Total() const;
  Term Dominant() const;
};

// Round-to-nearest errors: what they can reach together, and their sub-Gaussian deviation.
struct Scatter {
  double worst = 0;
  double deviation = 0;
};

// What two independent scatters stay within, but for the tight tier's false-alarm probability.
double Reach(const Scatter& a, const Scatter& b = {});

// With 2 exp(-z^2 / 2) for each of 8 * 10^10 events, a run's chance of a false alarm is under 1e-9.
inline constexpr double kDeviations = 9.7;

// A rounding error that is uniform on [-h, h] is sub-Gaussian with deviation h / sqrt(3).
inline constexpr double kUniformDeviation = 0.57735026918962584;

// The budget's own rounding: fp32 sums of up to kChunkKeys magnitudes, and the fp64 reference.
inline constexpr double kEvaluationError = 0x1p-12;

// What all of a row's elements share.
struct RowFactors {
  double key_share = 1;   // pi: the keys' share of the denominator, the rest being the sink's.
  double gain = 1;        // pi / D: turns an error in the keys' numerator into one in the output.
  double sink_error = 0;  // The sink's own error, as a share of the output.
  double sum_error = 0;   // Accumulating the denominator, relative.
  double common = 0;      // theta - 1: the last factors that scale a whole row.
  double lift = 0;        // What subnormal operands add to the largest partial sum.
  double floor = 0;       // Everything that underflows fp32.
};

class TileBudget {
 public:
  // `tier` is kBound or kTight.
  TileBudget(const AttentionProblem& problem, const RowTile& tile, const Contract& contract,
             Dequantization form, Tier tier, int threads);

  bool IsEmpty(int lane) const { return oracle_.IsEmpty(lane); }
  double Reference(int lane, int channel) const {
    return sums_.mean[Index(lane, channel)] * factors_[lane].key_share;
  }
  // In the problem's base and sink convention.
  double ReferenceLse(int lane) const;

  Terms Allowance(int lane, int channel) const;
  Terms LseAllowance(int lane, const Format& stored_as) const;

  // The pieces, for the row tests.
  const TileOracle& Oracle() const { return oracle_; }
  const KeyErrors& Keys() const { return keys_; }
  const WeightTies& Ties() const { return ties_.value(); }
  const ValueSums& Sums() const { return sums_; }
  const Contract& Promised() const { return contract_; }
  double WeightRoundoff() const { return precision_.weight_roundoff; }
  const RowFactors& Factors(int lane) const { return factors_[lane]; }
  // The partials' term beyond u_p P: rounding the errors that they carry, and subnormal partials.
  double PartialRemainder(int lane, int channel) const;
  static size_t Index(int lane, int channel) {
    return static_cast<size_t>(channel) * kTileRows + lane;
  }

 private:
  RowFactors FactorsOf(int lane) const;
  double DenominatorRounding(int lane) const;
  double SinkExponentError(int lane) const;
  double Magnitude(int lane) const;
  double Drift(size_t index) const;
  double Accumulation(int lane, size_t index) const;
  void Apportion(int lane, double shift, Terms& terms) const;

  const Contract& contract_;
  Precision precision_;
  TileOracle oracle_;
  KeyErrors keys_;
  std::optional<WeightTies> ties_;
  ValueSums sums_;
  PerLane<RowFactors> factors_;
};

}  // namespace lastbit
