// The allowances of one row, from its sums and the contract. docs/budgets.md derives them.
#pragma once

#include <cfloat>
#include <cmath>

#include "verify/ops/attention/budget/formulas/sums.h"

namespace lastbit {

// What all of a row's elements share.
struct RowFactors {
  bool exact = true;      // It has no keys, or an infinite sink: the output must be 0.
  double key_share = 1;   // pi: the keys' share of the denominator, the rest being the sink's.
  double gain = 1;        // pi / Z: turns an error in the keys' numerator into one in the output.
  double sink_error = 0;  // The sink's own error, as a share of the output.
  double sum_error = 0;   // Accumulating the denominator, relative.
  double common = 0;      // theta - 1: the last factors that scale a whole row.
  double lift = 0;        // What subnormal operands add to the largest partial sum.
  double floor = 0;       // Everything that underflows fp32.
  double carried = 0;     // The most that the keys' denominator can be.

  // The shares in which a report splits the keywise sums between terms.
  double underflow_share = 0;
  double truncation_share = 0;
  double score_share = 0;
  double exp_share = 0;
};

// The errors that arise in one channel alone, in units of the output.
struct ChannelErrors {
  // Biased errors can make the output this much too low, or too high.
  double below = 0;
  double above = 0;
  double accumulation = 0;  // The deviation of the rest of accumulating.
  // Rounding to nearest: the output at its worst, and the partials' u_p P and u_p R.
  double output_rounding = 0;
  double partial_total = 0;
  double partial_spread = 0;
};

class RowAllowances {
 public:
  // The arguments must outlive it. `factors` must get FindFactors() before an allowance is asked
  // for.
  RowAllowances(const RowSums& sums, const RowFactors& factors, const Precision& precision)
      : sums_(sums), factors_(factors), precision_(precision) {}

  RowFactors FindFactors() const;

  double Reference(double mean) const { return mean * factors_.key_share; }
  // In the problem's base and sink convention.
  double ReferenceLse() const;

  Terms AllowanceOf(const ChannelSums& channel) const;
  Terms LseAllowance(const Format& stored_as) const;
  // Limits that hold even where the allowances are infinite. The second leaves out storage.
  double LargestOutput() const;
  double LargestLseError() const;

  double SinkExponentError() const;
  double Magnitude() const;

  // Only where measured. `size` bounds the output before it is rounded.
  ChannelErrors ErrorsOfChannel(const ChannelSums& channel, double size) const;

  const RowSums& Sums() const { return sums_; }
  const RowFactors& Factors() const { return factors_; }
  const Precision& Types() const { return precision_; }

 private:
  struct Accumulation {
    double below;
    double above;
    double deviation;

    double Total() const { return std::max(below, above) + kDeviations * deviation; }
  };

  double DenominatorRounding() const;
  double Drift(const ChannelSums& channel) const;
  Accumulation AccumulationOf(const ChannelSums& channel) const;
  Accumulation MeasuredAccumulation(const ChannelSums& channel) const;
  double PartialSpread(const ChannelSums& channel) const;
  double PartialRemainder(const ChannelSums& channel, double accumulation) const;
  double OutputRounding(double size) const;
  void Apportion(double shift, Terms& terms) const;

  const RowSums& sums_;
  const RowFactors& factors_;
  const Precision& precision_;
};

// The tests of a whole row take a `Row`. That is a RowAllowances with a `Team` and a `Width()`, and
// for each channel `At()`, which gives its sums, `Out()`, which is the reference, `Allowance()`,
// `Stored()`, which is the kernel's output, and `Error()`.

inline double RowAllowances::ReferenceLse() const {
  const bool with_sink = precision_.lse_has_sink;
  const double lse = sums_.key_lse;
  return (with_sink ? LogAddExp(lse, sums_.sink) : lse) * precision_.lse_unit;
}

// G: bounds the row's maximum, its LSE and a sink above them.
inline double RowAllowances::Magnitude() const {
  const double lse = sums_.key_lse;
  const double with_sink = std::max(lse, EffectiveSink(sums_.sink, sums_.key_lse));
  return std::max(std::max(std::fabs(sums_.top), std::fabs(lse)), std::fabs(with_sink)) +
         sums_.arithmetic.log_range;
}

// The sink is converted to base 2, and may then be carried through the loop like a key.
inline double RowAllowances::SinkExponentError() const {
  const RowArithmetic& row = sums_.arithmetic;
  const double sink = std::max(EffectiveSink(sums_.sink, sums_.key_lse), sums_.key_lse - 200);
  const double size = std::max(Magnitude(), std::fabs(sink));
  return (2 + row.maximum_roundings) * kU32 * size + LseFormationError(size, row.log_range) +
         3 * kU32 * (std::fabs(sums_.top - sink) + row.log_range) + row.exponentials +
         row.rescaling;
}

// E_w = u_w (1 + C) + X: the worst that summing rounded weights adds to the keys' denominator.
inline double RowAllowances::DenominatorRounding() const {
  if (!precision_.rounded_denominator) return 0;
  return precision_.weight_roundoff * (1 + sums_.totals.shift) + sums_.totals.underflow;
}

// By Jensen's inequality the shifted weights sum to at least exp(-sum p epsilon), so the computed
// denominator is at least
//
//   Z = pi max(0, exp(-sum p epsilon) - E_w - E_l) + (1 - pi) exp(-epsilon_0) (1 - kappa_l)
inline RowFactors RowAllowances::FindFactors() const {
  if (sums_.empty) return {};
  const RowArithmetic& row = sums_.arithmetic;
  const KeySums& totals = sums_.totals;
  const double sink_gap = sums_.sink - sums_.key_lse;
  const double sink_share = 1 / (1 + std::exp(-sink_gap));
  const double sink_exponent = SinkExponentError();

  RowFactors factors;
  factors.exact = sums_.sink == INFINITY;
  factors.key_share = 1 / (1 + std::exp(sink_gap));
  const double rounding = DenominatorRounding();
  factors.sum_error = row.denominator * (1 + totals.shift + rounding);
  const double keys_low = std::exp(-totals.exponent_error) - rounding - factors.sum_error;
  const double lowest = factors.key_share * std::max(keys_low, 0.0) +
                        sink_share * std::exp(-sink_exponent) * (1 - row.denominator);
  factors.gain = factors.key_share / std::max(lowest, 0.0);
  if (sink_share > 0) {
    factors.sink_error = sink_share * std::expm1(sink_exponent + row.denominator) / lowest;
  }

  // Weights taken against the merged LSE do not sum to 1, by that LSE's error and one exponential.
  // A sink applied afterwards does the same once more.
  const double steps = precision_.has_sinks ? 2 : 1;
  const double lse_step = LseFormationError(Magnitude(), row.log_range) + precision_.exp_error;
  // So does each step of a pairwise merge: an add, a logarithm near 0 and two exponentials.
  const double pairwise = row.merge_roundings * kU32 * (Magnitude() + 8) +
                          (row.merge_steps + row.merge_roundings) * precision_.exp_error;
  factors.common = std::expm1(steps * lse_step + pairwise);

  factors.lift = ValueLift(precision_, sums_);
  const auto keys = static_cast<double>(sums_.keys + 1);
  factors.floor = keys * (kNegligibleWeight * sums_.largest_value + 4 * double{FLT_MIN});
  factors.carried = 1 + totals.shift + rounding + factors.sum_error;
  factors.underflow_share = totals.underflow / (totals.underflow + totals.shift);
  const double truncated = precision_.weight_truncation * (1 + totals.shift);
  factors.truncation_share = truncated > 0 ? std::min(truncated / totals.underflow, 1.0) : 0;
  factors.score_share = totals.score_error / totals.exponent_error;
  factors.exp_share =
      (row.exponentials + row.rescaling + precision_.polynomial_error) / totals.exponent_error;
  return factors;
}

// Shares out an error from shifted weights, in proportion to what moves the row's exponents.
inline void RowAllowances::Apportion(double shift, Terms& terms) const {
  const RowFactors& factors = factors_;
  terms[Term::kScores] = shift * factors.score_share;
  terms[Term::kExp] = shift * factors.exp_share;
  terms[Term::kScale] = shift * (1 - factors.score_share - factors.exp_share);
}

// How far the kernel's sum of p |v| can be from the reference's.
inline double RowAllowances::Drift(const ChannelSums& channel) const {
  return precision_.weight_roundoff * channel.magnitude + channel.keywise;
}

// kappa_v ((A + N) / 2 + W) + kappa_1 (A + W), since no partial sum within a split exceeds (its sum
// of magnitudes + |its sum|) / 2.
inline RowAllowances::Accumulation RowAllowances::AccumulationOf(const ChannelSums& channel) const {
  const RowArithmetic& row = sums_.arithmetic;
  const double magnitude = channel.magnitude;
  const double sum = sums_.splits_known ? channel.split_total : std::fabs(channel.mean);
  const double excess = Drift(channel) + factors_.lift;
  const double chain = row.value_chain * ((magnitude + sum) / 2 + excess);
  const double once =
      row.value_once * (magnitude + excess) + (1 + precision_.weight_roundoff) * channel.flushable;
  if (channel.chain == nullptr) return {chain + once, chain + once, 0};

  Accumulation measured = MeasuredAccumulation(channel);
  if (!(measured.Total() < chain)) measured = {chain, chain, 0};
  const double unshared = row.unshared * channel.chain->largest;
  return {measured.below + once + unshared, measured.above + once + unshared, measured.deviation};
}

// Chopping only brings products and partial sums nearer to zero, so what the positive ones lose
// makes the output too low. fp32 adds of equal terms may err either way. A 13-bit sum is itself
// chopped only where it passes a power of two or meets a larger product.
inline RowAllowances::Accumulation RowAllowances::MeasuredAccumulation(
    const ChannelSums& channel) const {
  const RowArithmetic& row = sums_.arithmetic;
  const ValueChain& chain = *channel.chain;
  const double growth = factors_.carried;
  if (precision_.value_chop < kNarrowChop) {
    const double products = std::max(chain.lost_above, chain.lost_below);
    return {growth * (products + row.block_loss * chain.highest),
            growth * (products + row.block_loss * chain.lowest), growth * chain.deviation};
  }
  const double either =
      kNarrowChop / 2 * (chain.travel + chain.peaks) + row.wide_value_chain * chain.largest;
  return {growth * (chain.lost_above + either), growth * (chain.lost_below + either),
          growth * chain.deviation};
}

// R. Splits that are not known may be any runs of keys. No run's sum exceeds the largest partial
// sum M, and their magnitudes add up to at most the travel, so R^2 <= M * travel. Two halves that
// cancel may tie, which gives 2 M.
inline double RowAllowances::PartialSpread(const ChannelSums& channel) const {
  if (sums_.splits_known || channel.chain == nullptr) return channel.split_spread;
  const ValueChain& chain = *channel.chain;
  return std::min(std::max(2 * chain.largest, std::sqrt(chain.largest * chain.travel)),
                  channel.split_spread);
}

// The partials' term beyond u_p P: rounding the errors that they carry, and subnormal partials.
inline double RowAllowances::PartialRemainder(const ChannelSums& channel,
                                              double accumulation) const {
  const double subnormal = precision_.out_format.MinNormal() * factors_.carried;
  return factors_.gain * sums_.arithmetic.partial_roundoff *
         (Drift(channel) + accumulation + subnormal);
}

// Half an ulp for the last rounding. An earlier one may come before a factor, so only its relative
// error is known.
inline double RowAllowances::OutputRounding(double size) const {
  const Format& format = precision_.out_format;
  double rounded = 0;
  for (int earlier = 1; earlier < precision_.output_roundings; ++earlier) {
    rounded += format.UnitRoundoff() * std::max(size + rounded, format.MinNormal());
  }
  return rounded + format.HalfUlp(size + rounded);
}

// Since sum p (v - o) = 0 over the keys and the sink together, the quotient errs by at most
//
//   [pi (u_w A + U + accumulation + partials + |o| (C + E_w + E_l)) + the sink's error] / Z
//
// Beyond the worst case, the roundings of weights and partials add in quadrature between tie
// classes. Truncating is rounding to nearest after a move of half an ulp toward zero, so it adds
// each rounding's worst case once more.
inline Terms RowAllowances::AllowanceOf(const ChannelSums& channel) const {
  Terms terms;
  if (factors_.exact) return terms;
  const RowArithmetic& row = sums_.arithmetic;
  const RowFactors& factors = factors_;
  const KeySums& totals = sums_.totals;
  const double out = std::fabs(channel.mean) * factors.key_share;
  const double u = precision_.weight_roundoff;
  // The output's size in a denominator term, if rounded weights can reach the denominator.
  const double summed = precision_.rounded_denominator ? out : 0;

  // Errors in the numerator, and in the denominator times the output.
  const double underflow_share = factors.underflow_share;
  const double shift = channel.keywise * (1 - underflow_share) + totals.shift * (out + u * summed);
  const double underflow = channel.keywise * underflow_share + totals.underflow * summed;
  double rounding = u * (channel.magnitude + summed);
  double partials = row.partial_roundoff * channel.split_total;
  const double truncates = precision_.truncates_output ? 1 : 0;
  const double truncated_partials = truncates > 0 ? partials : 0;
  if (sums_.method != BudgetMethod::kWorstCase && rounding > 0) {
    const double lost_squares = factors.floor * (1 + sums_.largest_value);
    const double spread = std::sqrt(channel.squares + lost_squares) + summed * sums_.weight_spread;
    const double kept =
        Reach({rounding, kUniformDeviation * u * spread},
              {partials, kUniformDeviation * row.partial_roundoff * PartialSpread(channel)}) /
        (rounding + partials);
    rounding *= kept;
    partials *= kept;
  }

  Apportion(factors.gain * shift, terms);
  const double accumulation = AccumulationOf(channel).Total();
  const double truncation = factors.truncation_share > 0 ? factors.truncation_share * underflow : 0;
  terms[Term::kWeightRounding] = factors.gain * (rounding + truncation);
  terms[Term::kWeightUnderflow] = factors.gain * (underflow - truncation);
  terms[Term::kValueAccumulation] = factors.gain * accumulation + factors.floor;
  terms[Term::kDenominator] = factors.gain * factors.sum_error * out;
  terms[Term::kPartials] = factors.gain * (partials + truncated_partials) +
                           (1 + truncates) * PartialRemainder(channel, accumulation);
  terms[Term::kSink] = factors.sink_error * out;

  double size = out + terms.Total();
  terms[Term::kMerge] = factors.common * size;
  size += terms[Term::kMerge];
  terms[Term::kOutputRounding] = (1 + truncates) * OutputRounding(size);
  return terms;
}

inline ChannelErrors RowAllowances::ErrorsOfChannel(const ChannelSums& channel, double size) const {
  const RowFactors& factors = factors_;
  const double partial = factors.gain * sums_.arithmetic.partial_roundoff;
  const Accumulation accumulation = AccumulationOf(channel);
  const double subnormal = partial * precision_.out_format.MinNormal() * factors.carried;
  // What partials carry beyond the reference's is rounded with them.
  const double growth = factors.carried * (1 + precision_.weight_roundoff);
  ChannelErrors errors = {factors.gain * accumulation.below + factors.floor,
                          factors.gain * accumulation.above + factors.floor,
                          factors.gain * accumulation.deviation,
                          OutputRounding(size),
                          partial * (channel.split_total + Drift(channel)) + subnormal,
                          partial * growth * PartialSpread(channel) + subnormal};
  if (precision_.truncates_output) {
    const ValueChain& chain = *channel.chain;
    const bool positive = channel.mean > 0;
    // Near zero, the errors before it may have changed the output's sign.
    const bool either = size > 2 * std::fabs(Reference(channel.mean));
    errors.below +=
        partial * chain.highest + subnormal + (positive || either ? errors.output_rounding : 0);
    errors.above +=
        partial * chain.lowest + subnormal + (!positive || either ? errors.output_rounding : 0);
  }
  return errors;
}

// However wrong the scores are, the output is a mean of the values. Rounding at most doubles a
// subnormal weight.
inline double RowAllowances::LargestOutput() const {
  const RowArithmetic& row = sums_.arithmetic;
  const Format& format = precision_.out_format;
  const double roundings =
      std::pow(1 + format.UnitRoundoff(),
               static_cast<double>(precision_.output_roundings + precision_.merge_levels));
  const double growth = (1 + row.value_chain + row.value_once + row.unshared) *
                        (1 + factors_.common) / std::max(1 - row.denominator, 0.0);
  return 2 * growth * roundings * (sums_.largest_value + format.MinNormal());
}

// Likewise the denominator lies between the largest weight and n times that.
inline double RowAllowances::LargestLseError() const {
  if (sums_.empty) return INFINITY;
  const RowArithmetic& row = sums_.arithmetic;
  const double error = std::fabs(sums_.top - sums_.key_lse) + 2 * row.log_range +
                       SinkExponentError() + 2 * LseFormationError(Magnitude(), row.log_range);
  return error * precision_.lse_unit;
}

// With r the denominator's relative error, max(log(1 + r), -log Z), plus forming and storing it.
inline Terms RowAllowances::LseAllowance(const Format& stored_as) const {
  Terms terms;
  const double reference = ReferenceLse();
  if (std::isinf(reference)) return terms;
  const RowArithmetic& row = sums_.arithmetic;
  const bool with_sink = precision_.lse_has_sink;
  double magnitude = std::fabs(reference) / precision_.lse_unit + row.log_range;

  if (!sums_.empty) {
    const KeySums& totals = sums_.totals;
    const double share = with_sink ? factors_.key_share : 1;
    const double u = precision_.weight_roundoff;
    Apportion(share * totals.shift, terms);
    if (precision_.rounded_denominator) {
      const double spread = sums_.weight_spread;
      terms[Term::kWeightRounding] =
          share * (Reach({u, kUniformDeviation * u * spread}) + u * totals.shift);
      terms[Term::kWeightUnderflow] = share * totals.underflow;
    }
    terms[Term::kDenominator] = share * (factors_.sum_error + row.unshared);
    if (share < 1) {
      terms[Term::kSink] = (1 - share) * std::expm1(SinkExponentError() + row.denominator);
    }
    // So far these are relative errors of the denominator. Its logarithm can rise by log(1 + their
    // sum), and falls least far if the shifts are taken by Jensen's inequality.
    const double relative = terms.Total();
    const double unshifted =
        terms[Term::kWeightRounding] + terms[Term::kWeightUnderflow] + terms[Term::kDenominator];
    const double lowest = share * std::exp(-totals.exponent_error) - unshifted +
                          (1 - share) * std::exp(-SinkExponentError()) * (1 - row.denominator);
    const double logarithm = std::max(std::log1p(relative), -std::log(std::max(lowest, 0.0)));
    for (double& term : terms.values) term *= logarithm / relative;
    magnitude = std::max(magnitude, Magnitude());
  }

  terms[Term::kMerge] = LseFormationError(magnitude, row.log_range);
  if (with_sink) terms[Term::kSink] += terms[Term::kMerge];
  for (double& term : terms.values) term *= precision_.lse_unit;
  if (stored_as != kFp32) {
    // A 16-bit LSE may be rounded before the sink joins it, and again after.
    terms[Term::kOutputRounding] = stored_as.HalfUlp(std::fabs(reference) + terms.Total());
    if (with_sink)
      terms[Term::kOutputRounding] += stored_as.HalfUlp(magnitude * precision_.lse_unit);
  }
  return terms;
}

}  // namespace lastbit
