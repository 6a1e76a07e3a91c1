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

struct ScoreError {
  double accumulation;  // The part from summing q.k.
  double total;         // delta
};

// `magnitude` is T = |sm_scale| * sum |q||k|.
inline ScoreError PlainScoreError(double accumulation, float magnitude) {
  return {accumulation, accumulation + kScaleError * magnitude};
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
inline double SmallShift(double weight, double epsilon) { return weight * epsilon * (1 + epsilon); }
inline double LargeShift(double score, double key_lse, double epsilon) {
  return std::exp(score - key_lse + epsilon);
}

// At least e^epsilon.
inline double WeightGrowth(double epsilon) {
  return epsilon > 1 ? DBL_MAX : 1 + epsilon * (1 + epsilon);
}

// A key's factor in U. `rounded` is 1 + u_w.
inline float KeywiseError(float rounded, float shift, float underflow) {
  return rounded * shift + underflow;
}

// p (the key's tilt - the row's mean tilt)
inline float TimesTiltGap(float weight, double tilt, double mean) {
  return weight * static_cast<float>(Larger<double>(tilt - mean, -FLT_MAX));
}

// What the keys of a row share. The formulas for one key select between values that are already
// computed, so that loops over the lanes vectorise.
template <int kLanes>
class KeyRules {
 public:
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
  double WorstAccumulation(int lane, float magnitude, float flushable, double scaled) const {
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
  double ExponentError(int lane, double score, double delta) const {
    const double size = Larger(std::fabs(score) + delta, std::fabs(top_[lane]));
    const double error = delta + per_magnitude_[lane] * size + fixed_exponent_error_[lane] +
                         kDifferenceError * (top_[lane] - score + delta);
    return score >= -DBL_MAX ? error : 0;
  }

  // x: what truncating a weight loses, and rounding it to a subnormal number.
  double Underflow(int lane, double weight, double shift, double epsilon, double truncation) const {
    const double highest = weight + shift;
    const double growth = WeightGrowth(epsilon);
    const double lost = Smaller(highest, subnormal_loss_[lane] * growth);
    const double subnormal = weight - shift < subnormal_below_[lane] * growth ? lost : 0;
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
        precision.weight_normal * top_weight_[lane] / scale * WeightGrowth(key.exponent);
    if (!(weight - key.shift < below)) return;
    const double roundoff = precision.weight_roundoff + precision.weight_truncation;
    const double lost = std::min(weight + key.shift, roundoff * below);
    if (lost <= key.underflow) return;
    total += lost - key.underflow;
    key.underflow = static_cast<float>(lost);
  }

 private:
  std::array<double, kLanes> half_sum_error_ = {};
  std::array<double, kLanes> wide_share_ =
      {};  // Of the worst case, what the units of more than 13 bits have.
  std::array<double, kLanes> fixed_score_error_ = {};
  std::array<double, kLanes> per_magnitude_ = {};
  std::array<double, kLanes> fixed_exponent_error_ = {};
  std::array<double, kLanes> top_ = {};
  std::array<double, kLanes> top_weight_ = {};
  std::array<double, kLanes> subnormal_below_ = {};
  std::array<double, kLanes> subnormal_loss_ = {};
};

}  // namespace lastbit
