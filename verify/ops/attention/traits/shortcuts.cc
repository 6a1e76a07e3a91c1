#include "verify/ops/attention/traits/shortcuts.h"

#include "emulator/attention/formed_queries.h"
#include "verify/ops/attention/traits/error_study.h"
#include "verify/ops/attention/traits/query_fit.h"
#include "verify/ops/attention/traits/weight_fit.h"

namespace lastbit {
namespace {

constexpr int kShortcutRows = 64;

// In a longer row single roundings no longer show, and looking takes seconds.
constexpr int64_t kLongestTellingRow = 20'000;

// Even MXFP4 queries leave less error than this, unless the scores are huge.
constexpr double kHopelessMisfit = 0.6;

// A straight line between powers of two does no worse.
constexpr double kCrudestExp = 0.06;

std::string Percent(double share) { return Text("{:.2g}%", 100 * share); }

class ShortcutList {
 public:
  // Costs are measured on `call`, which has the queries that the kernel multiplies.
  ShortcutList(const SampledCall& call, const Contract& contract)
      : call_(call),
        problem_(call.Stored()),
        contract_(contract),
        promised_(PromisedWeightFormat(contract, problem_)),
        usual_rms_(PredictedFigures(call, call, contract).rms) {}

  std::vector<KernelTrait> Take() { return std::move(traits_); }

  void AddQueryForm(const QueryForm& form) {
    Contract declared = contract_;
    QueryForm& query = declared.query;
    query = form;
    // Keys that this form does not use may serve another type of cache.
    if (form.type == QueryType::kMxfp4) {
      query.scale = contract_.query.scale;
      query.scale_rule = contract_.query.scale_rule;
    } else {
      query.mx_rule = contract_.query.mx_rule;
    }
    const bool as_cache = form.type == Settled({.type = QueryType::kCache}, problem_).type;
    if (form.type != QueryType::kSame && as_cache && contract_.query.type <= QueryType::kCache) {
      query.type = QueryType::kCache;
    }
    if (form.type == QueryType::kSame && as_cache && contract_.query.type == QueryType::kCache) {
      query = contract_.query;
      query.prescale = form.prescale;
    }
    const double shift = ShiftFigures(call_.With(QueryForm()), call_).rms;
    Add("queries", QueryFormText(form),
        Text("that alone moves the output by {} RMS", Percent(shift)), declared)
        .certain = true;
  }

  void AddWeights(const WeightFit& fit) {
    if (fit.rounding && fit.rounding->format == kE5m2) return;  // No contract allows it.
    const Format format = FormatOfFit(fit);
    if (format != promised_) AddWeightType(format, fit);
    if (fit.top_weight && format != kBf16 && format != kFp32) AddUnderflow(format, *fit.top_weight);

    const bool truncates = fit.rounding && fit.rounding->mode == Rounding::kTowardZero &&
                           fit.rounding->format.fraction_bits <= format.fraction_bits;
    if (truncates && contract_.weight_rounding != PromisedRounding::kTruncate) {
      Contract declared = contract_;
      declared.weight_rounding = PromisedRounding::kTruncate;
      Add("weight rounding", Text("truncates its softmax weights to {}", format.name),
          MeasuredCost(true), declared)
          .catalogued = true;
    }
    // Rounding has harmonics of its own, and truncation has large ones.
    const double harmless = format.UnitRoundoff() * (truncates ? 1 : 0.25);
    if (fit.exp_error > std::max(harmless, contract_.exp_error * 0.75) &&
        fit.exp_error < kCrudestExp)
      AddExp(fit.exp_error);
  }

  void AddOutputTruncation() {
    if (contract_.output_rounding == PromisedRounding::kTruncate) return;
    // Beside errors of many ulps, the least bias of theirs would pass for half an ulp.
    if (MeasuredFigures(call_).rms > 8 * problem_.out_format.UnitRoundoff()) return;
    Contract declared = contract_;
    declared.output_rounding = PromisedRounding::kTruncate;
    Add("output rounding", Text("truncates its output to {}", problem_.out_format.name),
        MeasuredCost(true), declared)
        .catalogued = true;
  }

 private:
  // The measured type if the promised one does not cover it, and else the promised one.
  Format FormatOfFit(const WeightFit& fit) const {
    if (promised_.Bits() == 8) return promised_;
    if (fit.rounding && fit.rounding->format == kE4m3) {
      return problem_.values.parts.front().format == kE4m3Fnuz ? kE4m3Fnuz : kE4m3;
    }
    // Weights in the queries' own type are no shortcut, whatever a narrowed contract promises.
    const Format& own = problem_.query_format;
    if (fit.rounding && fit.rounding->format == kBf16) return own == kBf16 ? promised_ : kBf16;
    // TF32 rounds as fp16 does, but does not underflow.
    const bool underflows = fit.top_weight && *fit.top_weight <= 1;
    return own != kFp16 && (underflows || (fit.rounding && own == kFp32)) ? kFp16 : promised_;
  }

  void AddWeightType(const Format& format, const WeightFit& fit) {
    Contract declared = contract_;
    declared.weights = Parse<PromisedWeights>("weights", format.name);
    // Then calls with a 16-bit cache keep their budget.
    if (format == problem_.values.parts.front().format && format.Bits() == 8 &&
        contract_.weights == PromisedWeights::kQuery) {
      declared.weights = PromisedWeights::kCache;
    }
    KernelTrait& trait =
        Add("weights", Text("rounds its softmax weights to {}", format.name),
            MeasuredCost(false) +
                (format == kFp16 ? Vanishing(format, fit.top_weight.value_or(1)) : ""),
            declared);
    trait.catalogued = format.Bits() == 8;
    // No rounding of the weights errs by more, so a larger error has another cause.
    trait.certain = trait.catalogued && MeasuredFigures(call_).rms < format.UnitRoundoff();
  }

  void AddUnderflow(const Format& format, double measured_top) {
    // The fit used e4m3fn, whose numbers are twice those of e4m3fnuz.
    const double top = format == kE4m3Fnuz ? measured_top / 2 : measured_top;
    if (top > 0.6 * contract_.weight_scale * std::exp2(-contract_.max_headroom)) return;
    Contract declared = contract_;
    declared.weight_scale = std::clamp(top, 1.0, contract_.weight_scale);
    // The fit is good to an octave.
    if (top < 1) declared.max_headroom = std::ceil(-std::log2(top)) + 1;
    const std::string what =
        top < 1 ? Text(
                      "loses small weights, as when it flushes them or takes them against a "
                      "maximum about 2^{:.0f} above the top score",
                      -std::log2(top))
                : Text("scales its weights by only {} before it rounds them", top);
    KernelTrait& trait =
        Add("underflow", what, MeasuredCost(false) + Vanishing(format, top), declared);
    trait.needs_probe = top < 1;  // A maximum that starts at 0 does the same to negative scores.
    trait.catalogued = top >= 1;
  }

  void AddExp(double amplitude) {
    Contract declared = contract_;
    // The first harmonics miss the peaks, above all that of a jump between octaves.
    declared.exp_error = std::stod(Text("{:.1e}", 2 * amplitude));
    Add("exp",
        Text("computes exp with an error of about {}, as a polynomial does", Percent(amplitude)),
        MeasuredCost(false), declared);
  }

  static std::string Vanishing(const Format& format, double top) {
    return Text(", and weights below 2^{:.0f} of the largest vanish",
                std::log2(format.HalfUlp(0) / top));
  }

  std::string MeasuredCost(bool with_gain) const {
    const ErrorFigures figures = MeasuredFigures(call_);
    return Text("its error is {} RMS{}", Percent(figures.rms),
                with_gain ? Text(" with a gain of {:+.2g}%", 100 * figures.gain) : "");
  }

  KernelTrait& Add(std::string name, const std::string& what, const std::string& cost,
                   const Contract& declared) {
    traits_.push_back(
        {std::move(name),
         Text("With {}, the kernel {}: {}, where the contract's roundings give {} RMS.",
              TypesText(problem_), what, cost, Percent(usual_rms_)),
         Changes(contract_, declared)});
    return traits_.back();
  }

  const SampledCall& call_;
  const AttentionProblem& problem_;
  const Contract& contract_;
  Format promised_;
  double usual_rms_;
  std::vector<KernelTrait> traits_;
};

}  // namespace

std::string TypesText(std::string_view query, std::string_view cache) {
  if (query == cache) return Text("{} queries and cache", query);
  return Text("{} queries and {} {} cache", query, cache.starts_with('b') ? "a" : "an", cache);
}

std::string TypesText(const AttentionProblem& problem) {
  const bool packed = problem.packing != CachePacking::kPlain;
  return TypesText(problem.query_format.name,
                   packed ? Name(problem.packing) : problem.keys.parts.front().format.name);
}

std::vector<KernelTrait> AttentionShortcuts(std::span<const Case> calls,
                                            std::span<const float> row_ratios,
                                            const Contract& contract) {
  std::vector<SampledCall> samples;
  for (const Case& call : calls) {
    const auto rows = static_cast<int>(calls.size() > 1 ? kShortcutRows / 2 : kShortcutRows);
    const std::shared_ptr<const CallTiles> tiles = TellingTiles(call, contract, row_ratios, rows);
    const auto is_long = [](const RowTile& tile) { return tile.length > kLongestTellingRow; };
    if (std::ranges::all_of(tiles->tiles, is_long)) continue;
    SampledCall sample = BestFitting(tiles, contract);
    if (sample.Stored().fp8_out) continue;  // Its own rounding hides every shortcut.
    if (sample.Misfit() < kHopelessMisfit) samples.push_back(std::move(sample));
  }
  if (samples.empty()) return {};
  const std::optional<QueryForm> form = FitQueryForm(samples);
  for (SampledCall& sample : samples) {
    if (form) sample = WithBestDequantization(sample.With(*form), contract);
  }
  ShortcutList list(samples.front(), contract);
  if (form) list.AddQueryForm(*form);
  const WeightFit fit =
      FitWeights(samples, PromisedWeightFormat(contract, samples.front().Stored()));
  list.AddWeights(fit);
  if (fit.truncates_output) list.AddOutputTruncation();
  return list.Take();
}

}  // namespace lastbit
