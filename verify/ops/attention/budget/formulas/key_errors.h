// How far one key's softmax weight can be from the reference's.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "verify/ops/attention/budget/formulas/score_rules.h"
#include "verify/ops/attention/budget/formulas/sums.h"

namespace lastbit {

// Two rounded constants (sm_scale and log2 e), a product with each of those and of the query and
// cache scales, and the rounding of q * k where no FMA is used.
inline constexpr double kScaleError = 7 * kU32;

// A difference of scores rounds once, and twice more on its way to base 2.
inline constexpr double kDifferenceError = 3 * kU32;

// The formulas for one key take a `Real`. It is double, or float where the GPU finds that every
// term is small.
template <typename Real>
inline constexpr Real kLargestOf = sizeof(Real) == sizeof(float) ? FLT_MAX : DBL_MAX;

template <typename Real>
struct ScoreErrorIn {
  Real accumulation;  // The part from summing q.k.
  Real total;         // delta
};
using ScoreError = ScoreErrorIn<double>;

// `magnitude` is T = |sm_scale| * sum |q||k|.
template <typename Real>
inline ScoreErrorIn<Real> PlainScoreError(Real accumulation, float magnitude) {
  return {accumulation, accumulation + Real{kScaleError} * magnitude};
}

// The error of the scaled dot product passes through the cap, and the later steps add their own.
inline ScoreError RuledScoreError(const ScoreError& dot, const ScoreParts& parts,
                                  const Precision& precision) {
  const double slope = SteepestCapSlope(parts, precision.softcap, dot.total);
  return {slope * dot.accumulation,
          slope * dot.total + ScoreRuleError(parts, dot.total, precision)};
}

struct KeyError {
  float weight;     // p, or 0 where it is negligible.
  float exponent;   // epsilon
  float shift;      // c: moves the numerator and the denominator alike.
  float underflow;  // x: lost in truncating, or in rounding a subnormal weight.
};

inline KeyError NarrowKeyError(double weight, double epsilon, double shift, double underflow) {
  const double counted = weight + shift >= kNegligibleWeight ? 1 : 0;
  return {static_cast<float>(counted * weight), static_cast<float>(epsilon),
          static_cast<float>(counted * shift), static_cast<float>(counted * underflow)};
}

// c = p (e^epsilon - 1). Up to epsilon = 1 that is at most the first, and beyond it the second.
template <typename Real>
inline Real SmallShift(Real weight, Real epsilon) {
  return weight * epsilon * (1 + epsilon);
}
inline double LargeShift(double score, double key_lse, double epsilon) {
  return std::exp(score - key_lse + epsilon);
}

// At least e^epsilon.
template <typename Real>
inline Real WeightGrowth(Real epsilon) {
  return epsilon > 1 ? kLargestOf<Real> : 1 + epsilon * (1 + epsilon);
}

// A key's factor in U. `rounded` is 1 + u_w.
inline float KeywiseError(float rounded, float shift, float underflow) {
  return rounded * shift + underflow;
}

// p (the key's tilt - the row's mean tilt)
template <typename Real>
inline float TimesTiltGap(float weight, Real tilt, Real mean) {
  return weight * Larger(static_cast<float>(tilt - mean), -FLT_MAX);
}

// What the keys of a row share. The formulas for one key select between values that are already
// computed, so that loops over the lanes vectorise.
template <int kLanes, typename Real = double>
class KeyRules {
 public:
  // Rules are set as doubles, and may then be narrowed.
  void Narrow(int lane, const KeyRules<kLanes>& wide) {
    half_sum_error_[lane] = static_cast<Real>(wide.half_sum_error_[lane]);
    wide_share_[lane] = static_cast<Real>(wide.wide_share_[lane]);
    fixed_score_error_[lane] = static_cast<Real>(wide.fixed_score_error_[lane]);
    per_magnitude_[lane] = static_cast<Real>(wide.per_magnitude_[lane]);
    fixed_exponent_error_[lane] = static_cast<Real>(wide.fixed_exponent_error_[lane]);
    top_[lane] = static_cast<Real>(wide.top_[lane]);
    top_weight_[lane] = static_cast<Real>(wide.top_weight_[lane]);
    subnormal_below_[lane] = static_cast<Real>(wide.subnormal_below_[lane]);
    subnormal_loss_[lane] = static_cast<Real>(wide.subnormal_loss_[lane]);
  }

  // `query` and `key` are the largest elements.
  void SetArithmetic(int lane, const Precision& precision, const RowArithmetic& row, double query,
                     double key) {
    const double fp32_underflow = precision.qk_width * double{FLT_MIN} * (2 + query + key);
    half_sum_error_[lane] = row.score_sum / 2;
    wide_share_[lane] = row.score_sum > 0 ? row.wide_score_sum / row.score_sum : 1;
    fixed_score_error_[lane] =
        std::fabs(precision.score_scale) *
        (row.score_sum * SubnormalLift(precision, query, key) + fp32_underflow);
    per_magnitude_[lane] = row.maximum_roundings * kU32 + LseFormationError(1, 0);
    fixed_exponent_error_[lane] = row.exponentials + LseFormationError(0, row.log_range) +
                                  (per_magnitude_[lane] + kDifferenceError) * row.log_range +
                                  row.rescaling - std::log1p(-precision.polynomial_error);
  }

  // For a row with keys. `highest` is its largest s + delta.
  void SetTop(int lane, const Precision& precision, double highest, double lse, double given_sink) {
    const double headroom = precision.max_headroom * std::numbers::ln2;
    const double top = highest + headroom;
    const double sink = precision.sink_in_maximum ? EffectiveSink(given_sink, lse) : -DBL_MAX;
    top_[lane] = std::max(top, sink + headroom);
    top_weight_[lane] = std::exp(top_[lane] - lse);
    const double sum = precision.normalizes_weights ? 1 + std::exp(sink - lse) : 0;
    subnormal_below_[lane] = precision.weight_normal * std::max(top_weight_[lane], sum);
    // No contract lets a unit flush weights that the sink or normalising has made smaller: on a
    // long row that would drop them all.
    const double flushed =
        precision.flushes_weights ? precision.weight_normal * std::exp(top - lse) : 0;
    subnormal_loss_[lane] =
        std::max((precision.weight_roundoff + precision.weight_truncation) * subnormal_below_[lane],
                 flushed);
  }

  // No maximum that the kernel can reach is above this.
  double Top(int lane) const { return top_[lane]; }
  // The weight of that maximum.
  double TopWeight(int lane) const { return top_weight_[lane]; }
  // No weight above this is subnormal when it is rounded.
  double SubnormalBelow(int lane) const { return subnormal_below_[lane]; }

  // kappa_s (T + |x|) / 2, since no partial sum exceeds (sum |q||k| + |q.k|) / 2. Not finite if the
  // row does not see the key.
  Real WorstAccumulation(int lane, float magnitude, float flushable, Real scaled) const {
    return half_sum_error_[lane] * (magnitude + std::fabs(scaled)) + fixed_score_error_[lane] +
           flushable;
  }
  // `reach` is what chopping was measured to do.
  double ChoppedAccumulation(int lane, double worst, float reach) const {
    return Smaller(wide_share_[lane] * worst + reach, worst);
  }

  // With delta the score's error and G = max(|s| + delta, |t|) + Lambda, a weight's exponent errs
  // by
  //
  //   epsilon = delta + rho u G + 3u (t - s + delta + Lambda) + (6u G + 8u Lambda) + (f + 1) e
  //
  // Assumes that no running maximum is above t, which the contract's `max_headroom` promises.
  Real ExponentError(int lane, Real score, Real delta) const {
    const Real size = Larger(std::fabs(score) + delta, std::fabs(top_[lane]));
    const Real error = delta + per_magnitude_[lane] * size + fixed_exponent_error_[lane] +
                       Real{kDifferenceError} * (top_[lane] - score + delta);
    return score >= -kLargestOf<Real> ? error : 0;
  }

  // x: what truncating a weight loses, and rounding it to a subnormal number.
  Real Underflow(int lane, Real weight, Real shift, Real epsilon, Real truncation) const {
    const Real highest = weight + shift;
    const Real growth = WeightGrowth(epsilon);
    const Real lost = Smaller(highest, subnormal_loss_[lane] * growth);
    const Real subnormal = weight - shift < subnormal_below_[lane] * growth ? lost : 0;
    return subnormal + (truncation > 0 ? truncation * highest : 0);
  }

  // A kernel may round p s and multiply that by the stored code, where s is the value's own scale.
  // That errs by u_w like any rounding, but is subnormal once p < N w / |s|, with N the smallest
  // normal number and w the weight of the maximum. Such a weight loses
  //
  //   x = min(p + c, u_w N w e^epsilon / |s|)
  //
  // Assumes that such weights are neither flushed nor normalised first.
  void AddScaledUnderflow(int lane, const Precision& precision, double scale, KeyError& key,
                          double& total) const {
    if (!(scale > 0 && scale < 1)) return;
    const double weight = key.weight;
    const double below =
        precision.weight_normal * top_weight_[lane] / scale * WeightGrowth<double>(key.exponent);
    if (!(weight - key.shift < below)) return;
    const double roundoff = precision.weight_roundoff + precision.weight_truncation;
    const double lost = std::min(weight + key.shift, roundoff * below);
    if (lost <= key.underflow) return;
    total += lost - key.underflow;
    key.underflow = static_cast<float>(lost);
  }

 private:
  template <int, typename>
  friend class KeyRules;

  std::array<Real, kLanes> half_sum_error_ = {};
  // Of the worst case, what the units of more than 13 bits have.
  std::array<Real, kLanes> wide_share_ = {};
  std::array<Real, kLanes> fixed_score_error_ = {};
  std::array<Real, kLanes> per_magnitude_ = {};
  std::array<Real, kLanes> fixed_exponent_error_ = {};
  std::array<Real, kLanes> top_ = {};
  std::array<Real, kLanes> top_weight_ = {};
  std::array<Real, kLanes> subnormal_below_ = {};
  std::array<Real, kLanes> subnormal_loss_ = {};
};

}  // namespace lastbit
