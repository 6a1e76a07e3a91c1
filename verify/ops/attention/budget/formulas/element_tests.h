// The tests of one row's outputs and LSE, each against its own allowance.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "verify/engine/ratio.h"
#include "verify/ops/attention/budget/formulas/trend.h"

namespace lastbit {

// How a case stores its results, and what its contract says of rows with no keys.
struct OutputRules {
  bool is_fp8 = false;
  Format fp8_format = kE4m3;
  float fp8_scale = 1;
  bool has_lse = false;
  Format lse_format = kFp32;
  bool empty_rows_nan = false;
  bool empty_rows_unwritten = false;
  bool exact_sink_lse = false;          // And the LSE's base and type allow it.
  std::array<float, 3> empty_lse = {};  // The marks, of which some may repeat.
};

// Of the numbers that may be stored as `result`, a code times its scale, the one nearest to
// `reference`. The kernel's own number errs at least as much, and the same way, so the budget of a
// 16-bit output holds for this one.
//
// Assumes that dividing by the scale errs by at most four fp32 roundings, and that numbers beyond
// the format's range are clamped, or become infinity where it has one.
inline double NearestSource(const OutputRules& rules, bool truncates, float result,
                            double reference) {
  if (std::isnan(result)) return result;
  const Format& format = rules.fp8_format;
  const double quotient = std::fabs(double{result}) / rules.fp8_scale;
  const double code = RoundTo(quotient, format, Rounding::kNearestEven, Overflow::kSaturate);
  const double steps_up = truncates ? 2 : 1;
  double high = code == format.Max() ? INFINITY : code + steps_up * format.HalfUlp(code);
  // Just under a power of two, codes lie twice as close.
  double low = code == 0 ? -high : code - format.HalfUlp(code * (1 - format.UnitRoundoff()));
  if (std::isinf(result)) low = code + format.HalfUlp(code);

  constexpr double kDivision = 4 * kFp32.UnitRoundoff();
  low = (low - kDivision * std::fabs(low)) * rules.fp8_scale;
  high = (high + kDivision * high) * rules.fp8_scale;
  return result < 0 ? std::clamp(reference, -high, -low) : std::clamp(reference, low, high);
}

// What an output is judged as.
inline double JudgedOutput(const OutputRules& rules, const Precision& precision, float stored,
                           double reference) {
  return rules.is_fp8 ? NearestSource(rules, precision.truncates_output, stored, reference)
                      : stored;
}

// One test of one row: how many values failed, and the first of the worst.
struct RowCheck {
  double ratio = -1;  // Negative if nothing was compared.
  double kernel = 0;
  double reference = 0;
  double allowance = 0;
  int channel = 0;
  int failed = 0;

  static RowCheck Of(int channel, double kernel, double reference, double allowance) {
    const double ratio = kernel == reference ? 0 : Ratio(kernel - reference, allowance);
    return {ratio, kernel, reference, allowance, channel, ratio > 1 ? 1 : 0};
  }
  void Merge(const RowCheck& other) {
    const int total = failed + other.failed;
    if (other.ratio > ratio || (other.ratio == ratio && other.channel < channel)) *this = other;
    failed = total;
  }
};

struct OutputCheck {
  RowCheck check;
  bool live = false;        // The reference does not round to zeros.
  bool sees_zeros = false;  // Zeros would fail.
  bool excused = false;     // The row is empty, and holds NaN that its contract allows.

  void Merge(const OutputCheck& other) {
    check.Merge(other.check);
    live |= other.live;
    sees_zeros |= other.sees_zeros;
    excused |= other.excused;
  }
};

// `largest` is the row's LargestOutput.
template <typename Row>
OutputCheck CheckOutputs(const Row& row, const OutputRules& rules, double largest) {
  using Team = typename Row::Team;
  OutputCheck found;
  if (row.Sums().empty && rules.empty_rows_unwritten) return found;
  const Format& format = row.Types().out_format;
  const bool excuses_nan = row.Sums().empty && rules.empty_rows_nan;
  const double lost_in_fp8 = rules.is_fp8 ? rules.fp8_format.HalfUlp(0) * rules.fp8_scale : 0;
  const double rounds_to_zero = std::max(format.HalfUlp(0), lost_in_fp8);
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const float out = row.Stored(channel);
    const double reference = row.Out(channel);
    const double allowance = Smaller(largest + std::fabs(reference), row.Allowance(channel));
    found.live |= std::fabs(reference) > rounds_to_zero;
    found.sees_zeros |= std::fabs(reference) > allowance + lost_in_fp8;
    if (excuses_nan && std::isnan(out)) {
      found.excused = true;
      continue;
    }
    // Infinity is the right rounding of a result beyond the output's range.
    if (std::isinf(out) && std::isfinite(allowance) &&
        (out > 0 ? reference : -reference) + allowance > format.Max())
      continue;
    const double kernel = JudgedOutput(rules, row.Types(), out, reference);
    found.check.Merge(RowCheck::Of(channel, kernel, reference, allowance));
  }
  Team::Merge(found);
  return found;
}

inline RowCheck CheckLse(const RowAllowances& row, const OutputRules& rules, double kernel) {
  const bool empty = row.Sums().empty;
  if (empty && (rules.empty_rows_unwritten || (rules.empty_rows_nan && std::isnan(kernel))))
    return {};
  double reference = row.ReferenceLse();
  if (reference == -INFINITY) {  // No key and no sink: the contract says what marks that.
    reference = rules.empty_lse.front();
    for (const float mark : rules.empty_lse) {
      if (mark == kernel) reference = kernel;
    }
    // It is also the sink itself.
    if (row.Types().lse_has_sink && kernel == -INFINITY) reference = kernel;
  }
  const double stored = 2 * rules.lse_format.UnitRoundoff();
  const double limit = rules.exact_sink_lse && empty
                           ? 0
                           : row.LargestLseError() * (1 + stored) + stored * std::fabs(reference);
  return RowCheck::Of(0, kernel, reference,
                      Smaller(limit, row.LseAllowance(rules.lse_format).Total()));
}

// As most rows are never tested, a ratio that passes would not compare with another run's.
inline RowCheck CheckSize(const SizeTest& test) {
  return test.error <= test.allowance ? RowCheck() : RowCheck::Of(0, test.error, 0, test.allowance);
}

// What the later tests need to know of a row. It takes one byte, since a GPU sends back them all.
struct JudgedRow {
  bool live : 1 = false;
  bool sees_zeros : 1 = false;
  bool pooled : 1 = false;  // It has a weight in the tests of gain and scale.
  bool zeros_lean : 1 = false;
  bool gain_leans : 1 = false;
  bool scale_leans : 1 = false;

  static JudgedRow Of(const OutputCheck& outputs, const RowTrends& trends) {
    return {outputs.live,      outputs.sees_zeros,     trends.weight != 0,
            trends.zeros_lean, trends.fits[0].Leans(), trends.fits[1].Leans()};
  }
};

}  // namespace lastbit
