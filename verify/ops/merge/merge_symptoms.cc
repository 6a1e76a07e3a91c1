#include "verify/ops/merge/merge_symptoms.h"

#include <algorithm>
#include <functional>
#include <numbers>

#include "emulator/case/arrays.h"
#include "emulator/merge/merge_states.h"
#include "verify/ops/least_squares.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr size_t kMostMergedRows = 32;

struct FailedMerge {
  int64_t row = 0;
  std::vector<double> lses;   // In base e, with -inf for an empty part.
  std::vector<double> marks;  // As they were given.
  double top = -INFINITY;
  double lse = 0;  // The kernel's, in base e.
  bool is_finite = true;
};

// A part's weight, before it is divided by the sum of all.
using PartWeight = std::function<double(const FailedMerge&, size_t part)>;

class MergeStudy {
 public:
  MergeStudy(const Case& failed, const CaseResult& result, const Profile& profile)
      : problem_(ResolveMerge(failed, profile.contract.conventions.lse_base)),
        out_(ReadFloats(Shaped(failed, "out", {problem_.tokens, problem_.heads, problem_.width},
                               "tokens, heads, width"),
                        "out")),
        unit_(problem_.lse_base == LseBase::kTwo ? std::numbers::ln2 : 1) {
    const std::vector<float> lse =
        failed.Find("lse") != nullptr ? StoredLse(failed, problem_) : std::vector<float>();
    for (int64_t row = 0; row < std::ssize(result.row_ratios) && rows_.size() < kMostMergedRows;
         ++row) {
      if (!(result.row_ratios[row] > 1)) continue;
      FailedMerge& merge = rows_.emplace_back(FailedMerge{row, {}, {}});
      for (const AttentionOutputs& part : problem_.parts) {
        merge.marks.push_back(part.lse[row]);
        merge.lses.push_back(MarksEmpty(part.lse[row]) ? -INFINITY : part.lse[row] * unit_);
      }
      merge.top = std::ranges::max(merge.lses);
      merge.lse = lse.empty() ? NAN : lse[row] * unit_;
      merge.is_finite =
          std::ranges::all_of(OutOf(merge), [](float value) { return std::isfinite(value); });
    }
  }

  std::vector<Symptom> Run() {
    const auto is_right = [&](const FailedMerge& merge) { return Gives(merge, Right); };
    if (rows_.empty()) return {};
    if (std::ranges::none_of(rows_, &FailedMerge::is_finite)) {
      DescribeNan();
    } else if (std::ranges::all_of(rows_, is_right)) {
      GuessLse();
    } else {
      std::erase_if(rows_,
                    [&](const FailedMerge& merge) { return !merge.is_finite || is_right(merge); });
      GuessWeights();
    }
    return std::move(symptoms_);
  }

 private:
  static double Right(const FailedMerge& merge, size_t part) {
    return std::exp(merge.lses[part] - merge.top);
  }

  std::span<const float> OutOf(const FailedMerge& merge) const {
    return std::span(out_).subspan(merge.row * problem_.width, problem_.width);
  }

  bool Gives(const FailedMerge& merge, const PartWeight& weight_of, bool is_divided = true) const {
    std::vector<double> sum(problem_.width);
    double total = 0;
    for (size_t part = 0; part < merge.lses.size(); ++part) {
      const double weight = weight_of(merge, part);
      if (!(weight > 0)) continue;
      total += weight;
      for (int64_t i = 0; i < problem_.width; ++i)
        sum[i] += weight * problem_.parts[part].out[merge.row * problem_.width + i];
    }
    double errors = 0;
    double squares = 0;
    for (int64_t i = 0; i < problem_.width; ++i) {
      const double mean = is_divided && total > 0 ? sum[i] / total : sum[i];
      errors += std::pow(OutOf(merge)[i] - mean, 2);
      squares += mean * mean;
    }
    return std::sqrt(errors) <= (problem_.out_format.UnitRoundoff() + 1e-5) * std::sqrt(squares);
  }

  void If(const std::string& key, Insight insight, const std::string& text,
          const std::function<bool(const FailedMerge&)>& holds) {
    if (!rows_.empty() && std::ranges::all_of(rows_, holds))
      symptoms_.push_back({key, insight, text});
  }

  void TryWeights(const std::string& form, const std::string& text, const PartWeight& weight_of) {
    If("weights/" + form, Insight::kCause, text,
       [&](const FailedMerge& merge) { return Gives(merge, weight_of); });
  }

  void GuessWeights() {
    const auto power = [](double exponent) {
      return [=](const FailedMerge& merge, size_t part) {
        return std::exp((merge.lses[part] - merge.top) * exponent);
      };
    };
    const auto only_if = [](const std::function<bool(size_t, size_t)>& is_kept) {
      return [=](const FailedMerge& merge, size_t part) {
        return is_kept(part, merge.lses.size()) ? Right(merge, part) : 0;
      };
    };
    TryWeights("exp2", "The merge takes exp2 of LSEs that are in base e", power(std::numbers::ln2));
    TryWeights("exp", "The merge takes exp of LSEs that are in base 2", power(std::numbers::log2e));
    TryWeights("mean", "Parts are merged by a plain mean, not weighted by their LSEs", power(0));
    TryWeights("swapped", "The parts' weights are swapped",
               [](const FailedMerge& merge, size_t part) {
                 return Right(merge, merge.lses.size() - 1 - part);
               });
    TryWeights("last", "The last part is left out",
               only_if([](size_t part, size_t count) { return part + 1 < count; }));
    TryWeights("first", "The first part is left out",
               only_if([](size_t part, size_t /*count*/) { return part > 0; }));
    for (const size_t limit : {2, 4, 8, 16, 32, 64}) {
      TryWeights(Text("limit {}", limit), Text("Parts from {} on are left out", limit),
                 only_if([=](size_t part, size_t /*count*/) { return part < limit; }));
      If(Text("weights/values from {}", limit), Insight::kCause,
         Text("Parts from {} on count in the denominator, but their outputs are left out", limit),
         [&](const FailedMerge& merge) {
           double total = 0;
           for (size_t part = 0; part < merge.lses.size(); ++part) total += Right(merge, part);
           return Gives(
               merge,
               [&](const FailedMerge& /*merge*/, size_t part) {
                 return part < limit ? Right(merge, part) / total : 0;
               },
               false);
         });
    }
    for (const Format* format : {&kBf16, &kFp16}) {
      TryWeights("rounded", "The parts' LSEs are rounded to 16 bits",
                 [&](const FailedMerge& merge, size_t part) {
                   if (std::isinf(merge.lses[part])) return 0.0;
                   return std::exp(unit_ * RoundTo(merge.marks[part], *format,
                                                   Rounding::kNearestEven, Overflow::kSaturate) -
                                   merge.top);
                 });
    }
    const int64_t tokens = problem_.tokens;
    const int64_t heads = problem_.heads;
    for (const auto& [major, minor] : {std::pair(tokens, heads), {heads, tokens}}) {
      TryWeights("transposed", "The parts' LSEs are read with tokens and heads swapped",
                 [&, major = major, minor = minor](const FailedMerge& merge, size_t part) {
                   const float lse =
                       problem_.parts[part].lse[merge.row % major * minor + merge.row / major];
                   return MarksEmpty(lse)
                              ? 0
                              : std::exp(std::clamp(lse * unit_ - merge.top, -700.0, 700.0));
                 });
    }
    If("weights/undivided", Insight::kCause,
       "The weighted sum is not divided by the sum of the weights",
       [&](const FailedMerge& merge) { return Gives(merge, Right, false); });
    DescribeInputs("The output is wrong");
    if (symptoms_.empty()) SolveForWeights();
  }

  // The weight that each part really has in the first row, if they are few enough to tell.
  void SolveForWeights() {
    const size_t parts = problem_.parts.size();
    if (rows_.empty() || 3 * parts > 2 * static_cast<size_t>(problem_.width)) return;
    const FailedMerge& merge = rows_.front();
    std::vector<std::vector<double>> outputs(parts, std::vector<double>(problem_.width));
    double total = 0;
    for (size_t part = 0; part < parts; ++part) {
      if (std::isinf(merge.lses[part])) continue;
      total += Right(merge, part);
      std::copy_n(&problem_.parts[part].out[merge.row * problem_.width], problem_.width,
                  outputs[part].begin());
    }
    const std::vector<double> target(OutOf(merge).begin(), OutOf(merge).end());
    const std::vector<double> weights = LeastSquares(outputs, target).factors;
    const auto solved = [&](const FailedMerge& /*merge*/, size_t part) { return weights[part]; };
    if (!Gives(merge, solved, false)) return;
    size_t worst = 0;
    const auto error_of = [&](size_t part) {
      return std::fabs(weights[part] - Right(merge, part) / total);
    };
    for (size_t part = 0; part < parts; ++part)
      worst = error_of(part) > error_of(worst) ? part : worst;
    symptoms_.push_back(
        {"weights/any", Insight::kKind,
         Text("Parts are merged with the wrong weights (part {} of {} has {:.3f} where {:.3f} is "
              "right)",
              worst, parts, std::max(weights[worst], 0.0), Right(merge, worst) / total)});
  }

  void GuessLse() {
    const auto guess = [&](const char* form, const char* text,
                           const std::function<double(double, double)>& lse_of) {
      If(Text("lse/{}", form), Insight::kCause, Text("Only the LSE is wrong: {}", text),
         [&](const FailedMerge& merge) {
           double sum = 0;
           for (size_t part = 0; part < merge.lses.size(); ++part) sum += Right(merge, part);
           const double lse = lse_of(merge.top, std::log(sum));
           return std::fabs(merge.lse - lse) <= 1e-4 * (1 + std::fabs(lse));
         });
    };
    guess("maximum", "it is the largest part's, without the logarithm of the sum",
          [](double top, double /*log*/) { return top; });
    guess("no maximum", "the maximum is not added back to the logarithm of the sum",
          [](double /*top*/, double log) { return log; });
    guess("base 2", "its logarithm of the sum is in base 2",
          [](double top, double log) { return top + log * std::numbers::log2e; });
    guess("base e", "its logarithm of the sum is in base e",
          [](double top, double log) { return top + log * std::numbers::ln2; });
    DescribeInputs("Only the LSE is wrong");
  }

  void DescribeNan() {
    If("nan/empty part", Insight::kCircumstance,
       "NaN in the output of an empty part reaches the result, as 0 times NaN does",
       [&](const FailedMerge& merge) {
         for (size_t part = 0; part < merge.lses.size(); ++part) {
           if (std::isinf(merge.lses[part]) &&
               !std::isfinite(problem_.parts[part].out[merge.row * problem_.width]))
             return true;
         }
         return false;
       });
    DescribeInputs("The output is NaN or infinite");
  }

  // What the inputs of all the rows have in common.
  void DescribeInputs(std::string_view what) {
    const auto where = [&](const char* form, std::string_view text,
                           const std::function<bool(const FailedMerge&)>& holds) {
      If(Text("inputs/{} {}", what, form), Insight::kCircumstance, Text("{} where {}", what, text),
         holds);
    };
    where("all empty", "all parts are empty",
          [](const FailedMerge& merge) { return std::isinf(merge.top); });
    where("+inf", "an empty part is marked by an LSE of +inf",
          [](const FailedMerge& merge) { return std::ranges::count(merge.marks, INFINITY) > 0; });
    where("empty", "a part is empty",
          [](const FailedMerge& merge) { return std::isinf(std::ranges::min(merge.lses)); });
    where("low",
          "all LSEs are below -87, as when the maximum starts at 0 or is not subtracted, and every "
          "weight underflows",
          [](const FailedMerge& merge) { return std::isfinite(merge.top) && merge.top < -87; });
    where("large",
          "LSEs are beyond 87 either way, as when exp overflows or underflows because the maximum "
          "is not subtracted",
          [](const FailedMerge& merge) {
            return std::isfinite(merge.top) && std::fabs(merge.top) > 87;
          });
    where("apart", "LSEs are over 88 apart, as when exp overflows against anything but the largest",
          [](const FailedMerge& merge) {
            return merge.top - std::ranges::min(merge.lses) > 88 &&
                   std::isfinite(std::ranges::min(merge.lses));
          });
  }

  MergeProblem problem_;
  std::vector<float> out_;
  double unit_;
  std::vector<FailedMerge> rows_;
  std::vector<Symptom> symptoms_;
};

}  // namespace

std::vector<Symptom> MergeSymptoms(const Case& failed, const CaseResult& result,
                                   const Profile& profile) {
  return MergeStudy(failed, result, profile).Run();
}

}  // namespace lastbit
