#include "emulator/attention/merge.h"

#include <algorithm>
#include <functional>

#include "emulator/attention/softmax_steps.h"
#include "emulator/attention/triton_sum.h"
#include "numerics/array_math.h"
#include "numerics/convert.h"

namespace lastbit {
namespace {

class Merger {
 public:
  Merger(const Recipe& recipe, std::span<float> out) : recipe_(recipe), out_(out) {
    std::fill(out.begin(), out.end(), 0.0F);
  }

  // `sink` is in the base of the merge.
  float Online(std::span<const Part* const> parts, std::optional<float> sink = {}) {
    float max = -INFINITY;
    float sum = 0;
    for (const Part* part : parts) {
      if (part->log == -INFINITY) continue;
      const float next = std::max(max, part->log);
      const float of_old = Power(max - next);
      const float of_new = Power(part->log - next);
      const bool fuses_old = Fuses() && part->sum == 1;
      Combine({&sum, 1}, of_old, {&part->sum, 1}, of_new,
              fuses_old ? MergeFusion::kOld : recipe_.merge_fusion);
      Combine(out_, of_old, part->out, of_new, recipe_.merge_fusion);
      max = next;
    }
    if (sink) sum += Power(*sink - max);
    Divide(sum);
    return sink && std::isinf(sum) ? *sink : AddLog(max, sum);
  }

  float GlobalMax(std::span<const Part* const> parts) {
    const auto [max, sum] = MaxAndSum(parts);
    AddWeighted(parts, max);
    Divide(sum);
    return AddLog(max, sum);
  }

  float Shares(std::span<const Part* const> parts) {
    const auto [max, sum] = MaxAndSum(parts);
    const Divider divide(recipe_.merge_division, sum);
    for (const Part* part : parts) AddTimes(*part, divide(Power(part->log - max)));
    return AddLog(max, sum);
  }

  float TritonSum(std::span<const Part* const> parts, int row_width) {
    float max = -INFINITY;
    for (const Part* part : parts) max = std::max(max, part->log);
    std::vector<WeightedRow> sums;
    std::vector<WeightedRow> rows;
    for (const Part* part : parts) {
      const float weight = Power(part->log - max);
      sums.push_back({{&part->sum, 1}, weight});
      rows.push_back({part->out, weight});
    }
    const TritonReduction reduction(recipe_, std::ssize(parts), row_width);
    reduction.AddRows(rows, out_);
    const std::array<float, 2> totals = reduction.AddNumbers(sums);
    const std::array<Divider, 2> dividers = {
        {{recipe_.merge_division, totals[0]}, {recipe_.merge_division, totals[1]}}};
    for (int64_t column = 0; column < std::ssize(out_); ++column) {
      out_[column] = dividers[reduction.TotalFor(column)](out_[column]);
    }
    FlushIf(recipe_, out_);
    return AddLog(max, totals[0]);
  }

  float GlobalLse(std::span<const Part* const> parts, std::optional<float> sink) {
    const auto [max, sum] = MaxAndSum(parts);
    const float lse = AddLog(max, sum);
    const float to_base = BaseFactor(LseBase::kE, recipe_.merge_base);
    const float total = sink ? AddLog(lse, 1 + Power(std::fma(*sink, to_base, -lse))) : lse;
    AddWeighted(parts, total);
    // A sink far above the keys overflows the sum, and is then all that counts.
    return sink && std::isinf(total) ? *sink * to_base : total;
  }

  float Pairwise(std::span<const Part* const> parts, const Format& stored) {
    float lse = -INFINITY;
    for (const Part* part : parts) {
      if (part->log == -INFINITY) continue;
      RoundArray(out_, stored, recipe_.merge_rounding, Overflow::kNonFinite);
      const float max = std::max(lse, part->log);
      const float of_old = Power(lse - max);
      const float of_new = Power(part->log - max);
      const float sum = of_old + of_new * part->sum;
      const Divider divide(recipe_.merge_division, sum);
      Combine(out_, divide(of_old), part->out, divide(of_new), recipe_.merge_fusion);
      lse = AddLog(max, sum);
    }
    return lse;
  }

 private:
  bool Fuses() const { return recipe_.merge_fusion != MergeFusion::kNone; }

  float Power(float x) const {
    return Exp(recipe_.merge_exp, x * BaseFactor(recipe_.merge_base, BaseOf(recipe_.merge_exp)));
  }

  float AddLog(float max, float sum) const {
    const LogFunction function = LogFor(recipe_.merge_log, recipe_.merge_base);
    const float log = Log(function, sum);
    const float factor = BaseFactor(BaseOf(function), recipe_.merge_base);
    return Fuses() ? std::fma(log, factor, max) : log * factor + max;
  }

  // old = old * of_old + added * of_new. An empty `added` counts as zeros.
  void Combine(std::span<float> old, float of_old, std::span<const float> added, float of_new,
               MergeFusion fusion) {
    scratch_.assign(added.begin(), added.end());
    scratch_.resize(old.size());
    if (fusion != MergeFusion::kOld) Scale(old, of_old);
    if (fusion != MergeFusion::kNew) Scale(scratch_, of_new);
    if (fusion == MergeFusion::kOld) {
      FmaArray(old, of_old, scratch_);
      std::ranges::copy(scratch_, old.begin());
    } else {
      FmaArray(scratch_, fusion == MergeFusion::kNew ? of_new : 1, old);
    }
    FlushIf(recipe_, old);
  }

  void Scale(std::span<float> values, float factor) const {
    if (factor == 1) return;
    ScaleArray(values, factor);
    FlushIf(recipe_, values);
  }

  void AddTimes(const Part& part, float weight) {
    Combine(out_, 1, part.out, weight, Fuses() ? MergeFusion::kNew : MergeFusion::kNone);
  }

  void AddWeighted(std::span<const Part* const> parts, float reference) {
    for (const Part* part : parts) AddTimes(*part, Power(part->log - reference));
  }

  // Parts are dealt out to lanes, which are added by a butterfly.
  std::pair<float, float> MaxAndSum(std::span<const Part* const> parts) const {
    float max = -INFINITY;
    for (const Part* part : parts) max = std::max(max, part->log);
    std::vector<float> lanes(recipe_.merge_lanes);
    for (size_t i = 0; i < parts.size(); ++i) {
      float& lane = lanes[i % lanes.size()];
      const float weight = Power(parts[i]->log - max);
      lane = Fuses() ? std::fma(parts[i]->sum, weight, lane) : parts[i]->sum * weight + lane;
    }
    return {max, Reduce(Reduction::kFalling, std::span(lanes), std::plus())};
  }

  void Divide(float sum) {
    Divider(recipe_.merge_division, sum).Apply(out_);
    FlushIf(recipe_, out_);
  }

  const Recipe& recipe_;
  std::span<float> out_;
  std::vector<float> scratch_;
};

Merge MergeOf(const Recipe& recipe, int64_t parts) {
  return parts <= recipe.merge_online_up_to ? Merge::kOnline : recipe.merge;
}

}  // namespace

bool SinkJoinsMergeSum(const Recipe& recipe, int64_t parts) {
  return recipe.sink == SinkStage::kMergeSum && MergeOf(recipe, parts) == Merge::kOnline;
}

float MergeParts(const Recipe& recipe, std::span<const Part> parts, std::optional<float> sink,
                 const Format& stored, int row_width, std::span<float> out) {
  const Merge merge = MergeOf(recipe, std::ssize(parts));
  std::vector<const Part*> all;
  for (const Part& part : parts) all.push_back(&part);
  Merger merger(recipe, out);
  if (merge == Merge::kGlobalLse && recipe.sink == SinkStage::kDenominator) {
    return merger.GlobalLse(all, sink);
  }
  const Part of_sink{.out = {},
                     .log = sink.value_or(0) * BaseFactor(LseBase::kE, recipe.merge_base)};
  if (sink && SinkJoinsMergeSum(recipe, std::ssize(parts))) return merger.Online(all, of_sink.log);
  if (sink) all.push_back(&of_sink);
  if (merge == Merge::kShares) return merger.Shares(all);
  if (merge == Merge::kTritonSum) return merger.TritonSum(all, row_width);
  if (merge == Merge::kOnline) return merger.Online(all);
  if (merge == Merge::kGlobalMax) return merger.GlobalMax(all);
  if (merge == Merge::kGlobalLse) return merger.GlobalLse(all, std::nullopt);
  return merger.Pairwise(all, stored);
}

}  // namespace lastbit
