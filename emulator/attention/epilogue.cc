#include "emulator/attention/epilogue.h"

#include <algorithm>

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
    const bool early = sink_ && recipe_.sink != SinkStage::kAfterRounding;
    const bool merged = states_.size() > 1 || (early && recipe_.sink == SinkStage::kMerge);
    const std::optional<float> sink = early ? sink_ : std::nullopt;
    const float lse = merged ? Merged(sink) : Unsplit(sink);
    const Rounding mode = merged ? recipe_.merge_rounding : recipe_.output_rounding;
    if (sink_ && !early) {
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

  bool LseHasSink() const { return problem_.lse_sink == LseSink::kIncluded; }
  float InLseBase(float natural) const {
    return natural * BaseFactor(LseBase::kE, problem_.lse_base);
  }

  float Empty() {
    std::fill(out_.begin(), out_.end(), recipe_.empty_output == EmptyOutput::kNan ? kGpuNan : 0);
    if (sink_ && LseHasSink()) return InLseBase(*sink_);
    if (recipe_.empty_lse == EmptyLse::kZero) return 0;
    return recipe_.empty_lse == EmptyLse::kPlusInfinity ? INFINITY : -INFINITY;
  }

  // out = O / denominator, times the scales that O still lacks.
  void Normalize(const SplitState& state, float denominator, std::span<float> out) const {
    const auto read = [this](const Array<float>& tile, std::span<float> row) {
      for (size_t i = 0; i < row.size(); ++i) row[i] = tile[i * kTileRows + lane_];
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

  float Unsplit(std::optional<float> sink) {
    const SplitState& state = states_.front();
    const float max = state.max[lane_];
    const float sum = state.sum[lane_];
    const LseBase base = BaseOf(recipe_.exp);
    const float total = sink ? sum + Exp(recipe_.exp, *sink * BaseFactor(LseBase::kE, base) -
                                                          max * setting_.units.Factor(base))
                             : sum;
    Normalize(state, total, out_);
    // A sink far above the keys overflows the sum, and is then all that counts.
    if (sink && LseHasSink() && std::isinf(total)) return InLseBase(*sink);
    return setting_.units.Lse(max, LseHasSink() ? total : sum, problem_.lse_base);
  }

  Part PartOf(const SplitState& state, const Format& stored) const {
    const float max = state.max[lane_];
    const float sum = state.sum[lane_];
    if (sum == 0) return {};
    Part part{.out = std::vector<float>(out_.size())};
    Normalize(state, recipe_.normalized_partials ? sum : 1, part.out);
    Round(part.out, stored, recipe_.output_rounding);
    if (recipe_.normalized_partials) {
      part.log = setting_.units.Lse(max, sum, recipe_.merge_base);
    } else {
      part.log = max * setting_.units.Factor(recipe_.merge_base);
      part.sum = sum;
    }
    return part;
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
      group.log = MergeParts(recipe_, members, std::nullopt, stored, group.out);
      Round(group.out, stored, recipe_.merge_rounding);
    }
    return groups;
  }

  float Merged(std::optional<float> sink) {
    const Format& stored = FormatOf(recipe_.partial_type, problem_.out_format);
    std::vector<Part> parts;
    for (const SplitState& state : states_) parts.push_back(PartOf(state, stored));
    if (recipe_.merge_group > 0) parts = MergedInGroups(parts, stored);
    float lse = 0;
    if (!sink || !LseHasSink()) {
      lse = MergeParts(recipe_, parts, std::nullopt, stored, sink ? out_.first(0) : out_);
    }
    if (sink && std::isinf(*sink * BaseFactor(LseBase::kE, recipe_.merge_base)) && *sink > 0) {
      std::fill(out_.begin(), out_.end(), 0.0F);
      if (LseHasSink()) return InLseBase(*sink);
    } else if (sink) {
      const float with_sink = MergeParts(recipe_, parts, sink, stored, out_);
      if (LseHasSink()) lse = with_sink;
    }
    return lse * BaseFactor(recipe_.merge_base, problem_.lse_base);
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
