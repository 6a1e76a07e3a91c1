#include "emulator/attention/softmax_steps.h"

#include <numbers>

#include "numerics/array_math.h"
#include "numerics/cuda_math.h"
#include "numerics/special_functions.h"
#include "support/simd.h"

namespace lastbit {
namespace {

constexpr float kLog2e = std::numbers::log2e_v<float>;
constexpr float kLn2 = std::numbers::ln2_v<float>;

// 1 + c0 f + c1 f^2 + ... is near 2^f for f in [0, 1).
struct ExpPolynomial {
  std::array<float, 4> coefficients;
  double error;  // With the rounding of its evaluation.
};
constexpr std::array<ExpPolynomial, 3> kExpPolynomials = {
    {{{0.66596657F, 0.329922378F}, 2.06e-3},
     {{0.69511652F, 0.227646112F, 0.0770660192F}, 8.6e-5},
     {{0.693044841F, 0.241280153F, 0.0522425994F, 0.0134266065F}, 3.2e-6}}};

template <typename Argument>
void ForEachScore(std::span<float> scores, const Argument& argument) {
  Vectorized([&] {
    for (size_t first = 0; first < scores.size(); first += kTileRows) {
      float* lanes = &scores[first];
#pragma omp simd
      for (int row = 0; row < kTileRows; ++row) {
        const float result = argument(lanes[row], row);
        lanes[row] = lanes[row] == -INFINITY ? lanes[row] : result;
      }
    }
  });
}

}  // namespace

void FlushIf(const Recipe& recipe, std::span<float> values) {
  if (recipe.flush_subnormals) FlushArray(values);
}

float BaseFactor(LseBase from, LseBase to) {
  return from == to ? 1 : to == LseBase::kTwo ? kLog2e : kLn2;
}

float Base2Scale(ScaleProduct product, double sm_scale) {
  const auto rounded = static_cast<float>(sm_scale);
  if (product == ScaleProduct::kFp32) return rounded * kLog2e;
  if (product == ScaleProduct::kFp32Log2e) return static_cast<float>(sm_scale * double{kLog2e});
  return static_cast<float>((product == ScaleProduct::kFp64 ? rounded : sm_scale) *
                            std::numbers::log2e);
}

LseBase BaseOf(ExpFunction function) {
  const bool natural = function == ExpFunction::kExpf || function == ExpFunction::kExactExp;
  return natural ? LseBase::kE : LseBase::kTwo;
}

LseBase BaseOf(LogFunction function) {
  const bool natural = function == LogFunction::kLogf || function == LogFunction::kExactLog;
  return natural ? LseBase::kE : LseBase::kTwo;
}

LogFunction LogFor(LogFunction function, LseBase base) {
  if (function != LogFunction::kLogfOrLog2f) return function;
  return base == LseBase::kE ? LogFunction::kLogf : LogFunction::kLog2f;
}

float Exp(ExpFunction function, float x) {
  switch (function) {
    case ExpFunction::kEx2Ftz:
      return Ex2Ftz(x);
    case ExpFunction::kEx2:
      return Ex2(x);
    case ExpFunction::kExpf:
      return CudaExpf(x);
    case ExpFunction::kExactExp2:
      return static_cast<float>(std::exp2(double{x}));
    case ExpFunction::kExactExp:
      break;
  }
  return static_cast<float>(std::exp(double{x}));
}

void ExpArray(ExpFunction function, std::span<float> values) {
  if (function == ExpFunction::kEx2Ftz || function == ExpFunction::kEx2) {
    return Ex2Array(values, function == ExpFunction::kEx2);
  }
  for (float& value : values) value = Exp(function, value);
}

void PolynomialExpArray(int degree, LseBase base, std::span<float> values) {
  const ExpPolynomial& polynomial = kExpPolynomials.at(degree - 2);
  for (float& value : values) {
    const float x = value * BaseFactor(base, LseBase::kTwo);
    if (!(x >= -126 && x < 128)) {
      value = x < 0 ? 0 : x * INFINITY;
      continue;
    }
    const float whole = std::floor(x);
    float sum = 0;
    for (int i = degree - 1; i >= 0; --i)
      sum = std::fma(sum, x - whole, polynomial.coefficients[i]);
    value = std::ldexp(std::fma(sum, x - whole, 1.0F), static_cast<int>(whole));
  }
}

double PolynomialExpError(int degree) {
  return degree == 0 ? 0 : kExpPolynomials.at(degree - 2).error;
}

float Log(LogFunction function, float x) {
  switch (function) {
    case LogFunction::kLg2:
      return Lg2Ftz(x);
    case LogFunction::kLogf:
      return CudaLogf(x);
    case LogFunction::kLog2f:
    case LogFunction::kLogfOrLog2f:
      return CudaLog2f(x);
    case LogFunction::kExactLog2:
      return static_cast<float>(std::log2(double{x}));
    case LogFunction::kExactLog:
      break;
  }
  return static_cast<float>(std::log(double{x}));
}

Divider::Divider(Division division, float denominator)
    : divides_(division == Division::kDivide),
      denominator_(denominator),
      prescale_(division == Division::kDivFull ? DivFullScale(denominator) : 1),
      reciprocal_(division == Division::kRcp || division == Division::kDivFull
                      ? RcpFtz(denominator * prescale_)
                      : 1 / denominator) {}

void Divider::Apply(std::span<float> values) const {
  if (prescale_ != 1) ScaleArray(values, prescale_);
  if (!divides_) return ScaleArray(values, reciprocal_);
  for (float& value : values) value /= denominator_;
}

bool FoldsCap(const Recipe& recipe, const ScoreFunction& function) {
  return recipe.cap_form == CapForm::kFolded && function.softcap > 0 && function.slopes.empty() &&
         !function.bias;
}

ScoreUnits::ScoreUnits(const Recipe& recipe, const ScoreFunction& function, FoldedScales folded)
    : recipe_(recipe) {
  const bool scaled = !function.IsPlain() || folded.applied;
  const double sm_scale = FoldsCap(recipe, function) ? function.softcap
                          : scaled                   ? 1
                                                     : function.scale;
  if (scaled) folded = {};
  const float natural = folded.Times(static_cast<float>(sm_scale), recipe.scale_order);
  const float base2 = folded.Times(Base2Scale(recipe.scale_product, sm_scale), recipe.scale_order);
  if (recipe.score_scale == ScoreScale::kRaw) {
    to_base2_ = base2;
    to_natural_ = natural;
  } else if (recipe.score_scale == ScoreScale::kNatural) {
    last_ = natural;
    to_base2_ = kLog2e;
  } else {
    const bool twice = recipe.score_scale == ScoreScale::kNaturalThenBase2;
    first_ = twice ? natural : 1;
    last_ = twice ? kLog2e : base2;
    to_natural_ = kLn2;
  }
  to_exp_ = Factor(BaseOf(recipe.exp));
}

float ScoreUnits::Subtrahend(float max) const {
  const auto offset = static_cast<float>(recipe_.weight_offset);
  return offset == 0 ? max * to_exp_ : std::fma(max, to_exp_, -offset);
}

void ScoreUnits::WeightArguments(const Lanes& max, bool tile_is_short,
                                 std::span<float> scores) const {
  const float k = to_exp_;
  const Exponent form = recipe_.weight_exponent;
  if (form == Exponent::kUnfused || (form == Exponent::kFused && k != 1)) {
    Lanes less;
    for (int row = 0; row < kTileRows; ++row) less[row] = Subtrahend(max[row]);
    if (form == Exponent::kUnfused) {
      return ForEachScore(scores, [&](float raw, int row) { return Scaled(raw) * k - less[row]; });
    }
    return ForEachScore(scores,
                        [&](float raw, int row) { return std::fma(Scaled(raw), k, -less[row]); });
  }
  if (form == Exponent::kDifference || (tile_is_short && recipe_.last_tile_unfused)) {
    ForEachScore(scores, [&](float raw, int row) { return (Scaled(raw) - max[row]) * k; });
  } else {
    ForEachScore(scores,
                 [&](float raw, int row) { return std::fma(raw * first_, last_, -max[row]) * k; });
  }
  if (recipe_.weight_offset == 0) return;
  for (float& argument : scores) argument += static_cast<float>(recipe_.weight_offset);
}

float ScoreUnits::SinkWeight(float sink, float max) const {
  const float to_base = BaseFactor(LseBase::kE, BaseOf(recipe_.exp));
  const Exponent form = recipe_.sink_exponent;
  if (form == Exponent::kUnfused) return Exp(recipe_.exp, sink * to_base - Subtrahend(max));
  if (form == Exponent::kFused) return Exp(recipe_.exp, std::fma(sink, to_base, -Subtrahend(max)));
  const float difference =
      form == Exponent::kDifference ? sink - max * to_natural_ : std::fma(-max, to_natural_, sink);
  return Exp(recipe_.exp, difference * to_base + static_cast<float>(recipe_.weight_offset));
}

float ScoreUnits::Rescale(float old_max, float max) const {
  if (old_max == -INFINITY) return 0;
  const float k = to_exp_;
  const Exponent form = recipe_.rescale_exponent;
  return Exp(recipe_.exp, form == Exponent::kFused     ? std::fma(old_max, k, -max * k)
                          : form == Exponent::kUnfused ? old_max * k - max * k
                                                       : (old_max - max) * k);
}

float ScoreUnits::Lse(float max, float sum, LseBase base) const {
  const LseForm form = recipe_.lse_form;
  const bool converts = form == LseForm::kBase2 || form == LseForm::kBase2FusedMax;
  const LseBase added_in = converts ? LseBase::kTwo : base;
  const LogFunction function = LogFor(recipe_.log, added_in);
  const float log = Log(function, std::ldexp(sum, -recipe_.weight_offset));
  const float of_log = BaseFactor(BaseOf(function), added_in);
  const bool from_base2 = form == LseForm::kFusedMaxFromBase2;
  const float of_max = from_base2 ? to_base2_ * BaseFactor(LseBase::kTwo, base) : Factor(added_in);
  float lse = max * of_max + log * of_log;
  if (form == LseForm::kFusedMax || form == LseForm::kBase2FusedMax || from_base2) {
    lse = std::fma(max, of_max, log * of_log);
  } else if (form == LseForm::kFusedLog) {
    lse = std::fma(log, of_log, max * of_max);
  } else if ((form == LseForm::kDividedMax || form == LseForm::kDivided) && of_max == kLn2) {
    lse = max / kLog2e + log * of_log;
  }
  return lse * BaseFactor(added_in, base);
}

}  // namespace lastbit
