#include "emulator/attention/epilogue.h"

#include <algorithm>
#include <numbers>

#include "emulator/attention/merge.h"
#include "numerics/array_math.h"
#include "numerics/convert.h"

namespace lastbit {
namespace {

class Epilogue {
 public:
  Epilogue(const ReplaySetting& setting, std::span<const SplitState> states, int lane, int head,
           std::span<float> out)
      : setting_(setting),
        problem_(setting.problem),
        recipe_(setting.recipe),
        states_(states),
        lane_(lane),
        out_(out) {
    if (!problem_.sinks.empty()) sink_ = problem_.sinks[head];
  }

  float Run() {
    const auto saw_key = [this](const SplitState& state) { return state.sum[lane_] != 0; };
    if (std::none_of(states_.begin(), states_.end(), saw_key)) return Empty();
    const bool late = sink_ && recipe_.sink == SinkStage::kAfterRounding;
    const bool pending = sink_ && !late && !states_.front().has_sink[lane_];
    const bool in_merge = recipe_.sink == SinkStage::kMerge || recipe_.sink == SinkStage::kMergeSum;
    const bool merged = states_.size() > 1 || (pending && in_merge);
    const std::optional<float> sink = pending ? sink_ : std::nullopt;
    const float lse = merged ? Merged(sink) : Unsplit(sink);
    const Rounding mode = merged ? recipe_.merge_rounding : recipe_.output_rounding;
    if (late) {
      Round(out_, problem_.out_format, mode);
      return ApplySinkAfterRounding(lse, *sink_);
    }
    RoundToOutput(problem_, mode, out_);
    return lse;
  }

 private:
  static void Round(std::span<float> values, const Format& format, Rounding mode) {
    RoundArray(values, format, mode, Overflow::kNonFinite);
  }

  int RowWidth() const { return std::max(setting_.whole_value_width, problem_.value_width); }
  bool LseHasSink() const { return problem_.lse_sink == LseSink::kIncluded; }
  float InLseBase(float natural) const {
    return natural * BaseFactor(LseBase::kE, problem_.lse_base);
  }

  // With kFirstSplit, a first split without keys weighs the sink against a maximum of 0. Nothing if
  // that would lose it.
  std::optional<float> WeightOfSinkAlone(float sink) const {
    if (recipe_.sink != SinkStage::kFirstSplit) return std::nullopt;
    const float weight = setting_.units.SinkWeight(sink, 0);
    const bool held = std::isnormal(std::ldexp(weight, -recipe_.weight_offset));
    return held ? std::optional(weight) : std::nullopt;
  }

  float Empty() {
    std::fill(out_.begin(), out_.end(), recipe_.empty_output == EmptyOutput::kNan ? kGpuNan : 0);
    if (sink_ && LseHasSink()) {
      const std::optional<float> alone = WeightOfSinkAlone(*sink_);
      return alone ? setting_.units.Lse(0, *alone, problem_.lse_base) : InLseBase(*sink_);
    }
    if (recipe_.empty_lse == EmptyLse::kZero) return 0;
    return recipe_.empty_lse == EmptyLse::kPlusInfinity ? INFINITY : -INFINITY;
  }

  // out = O / denominator, times the scales that O still lacks.
  void Normalize(const SplitState& state, float denominator, std::span<float> out,
                 float rescale = 1) const {
    const auto read = [&](const Array<float>& tile, std::span<float> row) {
      for (size_t i = 0; i < row.size(); ++i) row[i] = tile[i * kTileRows + lane_] * rescale;
      FlushIf(recipe_, row);
    };
    const float scale = setting_.operands.value_scale / recipe_.weight_scale;
    const Divider divide(recipe_.division, denominator * state.out_factor[lane_]);
    const bool early = recipe_.cache_scale == CacheScale::kFoldedEarly && scale != 1;
    const float factor = divide(early ? scale : 1);
    read(state.out, out);
    if (!state.last_tile.empty()) {
      std::vector<float> last_tile(out.size());
      read(state.last_tile, last_tile);
      ScaleArray(out, factor * state.last_factor[lane_]);
      FmaArray(last_tile, factor, out);
    } else if (early) {
      ScaleArray(out, factor);
    } else {
      divide.Apply(out);
    }
    FlushIf(recipe_, out);
    if (early || scale == 1) return;
    ScaleArray(out, scale);
    FlushIf(recipe_, out);
  }

  // With kMaximum, if the sink is above every score.
  float UnsplitBelowSink(float sink) {
    const SplitState& state = states_.front();
    const ScoreUnits& units = setting_.units;
    const float max = state.max[lane_];
    const float drop = max * units.Factor(LseBase::kE) - sink;
    const float factor = Exp(recipe_.exp, drop * BaseFactor(LseBase::kE, BaseOf(recipe_.exp)));
    const float total = std::fma(state.sum[lane_], factor, std::ldexp(1.0F, recipe_.weight_offset));
    Normalize(state, total, out_, factor);
    if (std::isinf(sink)) std::ranges::fill(out_, 0.0F);
    if (!LseHasSink()) return units.Lse(max, state.sum[lane_], problem_.lse_base);
    return InLseBase(sink) + units.Lse(0, total, problem_.lse_base);
  }

  float Unsplit(std::optional<float> sink) {
    const SplitState& state = states_.front();
    const float max = state.max[lane_];
    const float sum = state.sum[lane_];
    if (sink && recipe_.sink == SinkStage::kMaximum &&
        *sink > max * setting_.units.Factor(LseBase::kE)) {
      return UnsplitBelowSink(*sink);
    }
    const float total = sink ? sum + setting_.units.SinkWeight(*sink, max) : sum;
    Normalize(state, total, out_);
    // A sink far above the keys overflows the sum, and is then all that counts.
    if (sink && LseHasSink() && std::isinf(total)) return InLseBase(*sink);
    return setting_.units.Lse(max, LseHasSink() ? total : sum, problem_.lse_base);
  }

  Part PartOf(const SplitState& state, float sum, const Format& stored) const {
    const float max = state.max[lane_];
    if (sum == 0) return {};
    const float unit = std::ldexp(1.0F, recipe_.weight_offset);
    Part part{.out = std::vector<float>(out_.size())};
    Normalize(state, recipe_.normalized_partials ? sum : unit, part.out);
    Round(part.out, stored, recipe_.output_rounding);
    if (recipe_.normalized_partials) {
      part.log = setting_.units.Lse(max, sum, recipe_.merge_base);
    } else {
      part.log = max * setting_.units.Factor(recipe_.merge_base);
      part.sum = sum / unit;
    }
    return part;
  }

  // The first split with the sink in it, for the stages that put it there and if it fits.
  std::optional<Part> FirstPartWith(float sink, const Format& stored) const {
    const bool starts = recipe_.sink == SinkStage::kStart;
    if ((!starts && recipe_.sink != SinkStage::kFirstSplit) || !LseHasSink()) return std::nullopt;
    const SplitState& state = states_.front();
    if (state.sum[lane_] != 0) {
      const float total = state.sum[lane_] + setting_.units.SinkWeight(sink, state.max[lane_]);
      if (!std::isfinite(total)) return std::nullopt;
      return PartOf(state, total, stored);
    }
    Part part{.out = std::vector<float>(out_.size()),
              .log = sink * BaseFactor(LseBase::kE, recipe_.merge_base)};
    if (const std::optional<float> alone = WeightOfSinkAlone(sink)) {
      part.log = setting_.units.Lse(0, *alone, recipe_.merge_base);
    }
    return std::isfinite(part.log) ? std::optional(part) : std::nullopt;
  }

  // The first level of a merge in two.
  std::vector<Part> MergedInGroups(std::span<const Part> parts, const Format& stored) const {
    std::vector<Part> groups;
    while (!parts.empty()) {
      const auto members = parts.first(std::min<size_t>(recipe_.merge_group, parts.size()));
      parts = parts.subspan(members.size());
      Part& group = groups.emplace_back();
      if (std::ranges::all_of(members, &std::vector<float>::empty, &Part::out)) continue;
      group.out.resize(out_.size());
      group.log = MergeParts(recipe_, members, std::nullopt, stored, RowWidth(), group.out);
      Round(group.out, stored, recipe_.merge_rounding);
    }
    return groups;
  }

  float Merged(std::optional<float> sink) {
    const Format& stored = FormatOf(recipe_.partial_type, problem_.out_format);
    std::vector<Part> parts;
    for (const SplitState& state : states_) {
      parts.push_back(PartOf(state, state.sum[lane_], stored));
    }
    if (std::optional<Part> first = sink ? FirstPartWith(*sink, stored) : std::nullopt) {
      parts.front() = std::move(*first);
      sink.reset();
    }
    if (recipe_.merge_group > 0) parts = MergedInGroups(parts, stored);
    float lse = 0;
    if (!sink || !LseHasSink()) {
      lse =
          MergeParts(recipe_, parts, std::nullopt, stored, RowWidth(), sink ? out_.first(0) : out_);
    }
    if (sink && std::isinf(*sink * BaseFactor(LseBase::kE, recipe_.merge_base)) && *sink > 0 &&
        !SinkJoinsMergeSum(recipe_, std::ssize(parts))) {
      std::fill(out_.begin(), out_.end(), 0.0F);
      if (LseHasSink()) return InLseBase(*sink);
    } else if (sink) {
      const float with_sink = MergeParts(recipe_, parts, sink, stored, RowWidth(), out_);
      if (LseHasSink()) lse = with_sink;
    }
    const float factor = BaseFactor(recipe_.merge_base, problem_.lse_base);
    const bool divides = recipe_.lse_form == LseForm::kDivided && factor < 1;
    return divides ? lse / std::numbers::log2e_v<float> : lse * factor;
  }

  // A framework's elementwise operations after the kernel: logaddexp, exp and a product.
  float ApplySinkAfterRounding(float lse, float sink) {
    const float natural = lse * BaseFactor(problem_.lse_base, LseBase::kE);
    const float share = Exp(ExpFunction::kExactExp, -std::fabs(natural - sink));
    const float total = std::max(natural, sink) + static_cast<float>(std::log1p(double{share}));
    const float factor = Exp(ExpFunction::kExactExp, natural - total);
    ScaleArray(out_, factor);
    RoundToOutput(problem_, Rounding::kNearestEven, out_);
    return LseHasSink() ? InLseBase(total) : lse;
  }

  const ReplaySetting& setting_;
  const AttentionProblem& problem_;
  const Recipe& recipe_;
  std::span<const SplitState> states_;
  int lane_;
  std::span<float> out_;
  std::optional<float> sink_;
};

}  // namespace

float FinishRow(const ReplaySetting& setting, std::span<const SplitState> states, int lane,
                int head, std::span<float> out) {
  return Epilogue(setting, states, lane, head, out).Run();
}

}  // namespace lastbit
