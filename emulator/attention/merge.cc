#include "emulator/attention/merge.h"

#include <algorithm>
#include <functional>

#include "emulator/attention/softmax_steps.h"
#include "numerics/convert.h"

namespace lastbit {
namespace {

class Merger {
 public:
  Merger(const Recipe& recipe, std::span<float> out) : recipe_(recipe), out_(out) {
    std::fill(out.begin(), out.end(), 0.0F);
  }

  float Online(std::span<const Part* const> parts) {
    float max = -INFINITY;
    float sum = 0;
    for (const Part* part : parts) {
      if (part->log == -INFINITY) continue;
      const float next = std::max(max, part->log);
      const float of_old = Power(max - next);
      const float of_new = Power(part->log - next);
      sum = Combine(sum, of_old, part->sum, of_new,
                    Fuses() && part->sum == 1 ? MergeFusion::kOld : recipe_.merge_fusion);
      Accumulate(of_old, *part, of_new, recipe_.merge_fusion);
      max = next;
    }
    Divide(sum);
    return AddLog(max, sum);
  }

  float GlobalMax(std::span<const Part* const> parts) {
    const auto [max, sum] = MaxAndSum(parts);
    AddWeighted(parts, max);
    Divide(sum);
    return AddLog(max, sum);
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
      Accumulate(divide(of_old), *part, divide(of_new), recipe_.merge_fusion);
      lse = AddLog(max, sum);
    }
    return lse;
  }

 private:
  bool Fuses() const { return recipe_.merge_fusion != MergeFusion::kNone; }
  float Flushed(float x) const { return FlushedIf(recipe_.flush_subnormals, x); }

  float Power(float x) const {
    return Exp(recipe_.merge_exp, x * BaseFactor(recipe_.merge_base, BaseOf(recipe_.merge_exp)));
  }

  float AddLog(float max, float sum) const {
    const float log = Log(recipe_.merge_log, sum);
    const float factor = BaseFactor(BaseOf(recipe_.merge_log), recipe_.merge_base);
    return Fuses() ? std::fma(log, factor, max) : log * factor + max;
  }

  float Combine(float old, float of_old, float added, float of_new, MergeFusion fusion) const {
    if (fusion == MergeFusion::kOld) return Flushed(std::fma(old, of_old, Flushed(added * of_new)));
    if (fusion == MergeFusion::kNew) return Flushed(std::fma(added, of_new, Flushed(old * of_old)));
    return Flushed(Flushed(old * of_old) + Flushed(added * of_new));
  }

  void Accumulate(float of_old, const Part& part, float of_new, MergeFusion fusion) {
    for (size_t i = 0; i < out_.size(); ++i) {
      out_[i] = Combine(out_[i], of_old, part.out.empty() ? 0 : part.out[i], of_new, fusion);
    }
  }

  void AddWeighted(std::span<const Part* const> parts, float reference) {
    for (const Part* part : parts) {
      Accumulate(1, *part, Power(part->log - reference),
                 Fuses() ? MergeFusion::kNew : MergeFusion::kNone);
    }
  }

  // Parts are dealt out to lanes, which are added by a butterfly.
  std::pair<float, float> MaxAndSum(std::span<const Part* const> parts) const {
    float max = -INFINITY;
    for (const Part* part : parts) max = std::max(max, part->log);
    std::vector<float> lanes(recipe_.merge_lanes);
    for (size_t i = 0; i < parts.size(); ++i) {
      float& lane = lanes[i % lanes.size()];
      lane = Combine(lane, 1, parts[i]->sum, Power(parts[i]->log - max),
                     Fuses() ? MergeFusion::kNew : MergeFusion::kNone);
    }
    return {max, Reduce(Reduction::kFalling, std::span(lanes), std::plus())};
  }

  void Divide(float sum) {
    const Divider divide(recipe_.merge_division, sum);
    for (float& value : out_) value = Flushed(divide(value));
  }

  const Recipe& recipe_;
  std::span<float> out_;
};

}  // namespace

float MergeParts(const Recipe& recipe, std::span<const Part> parts, std::optional<float> sink,
                 const Format& stored, std::span<float> out) {
  const Merge merge =
      std::ssize(parts) <= recipe.merge_online_up_to ? Merge::kOnline : recipe.merge;
  std::vector<const Part*> all;
  for (const Part& part : parts) all.push_back(&part);
  Merger merger(recipe, out);
  if (merge == Merge::kGlobalLse && recipe.sink == SinkStage::kDenominator) {
    return merger.GlobalLse(all, sink);
  }
  const Part of_sink{.out = {},
                     .log = sink.value_or(0) * BaseFactor(LseBase::kE, recipe.merge_base)};
  if (sink) all.push_back(&of_sink);
  if (merge == Merge::kOnline) return merger.Online(all);
  if (merge == Merge::kGlobalMax) return merger.GlobalMax(all);
  if (merge == Merge::kGlobalLse) return merger.GlobalLse(all, std::nullopt);
  return merger.Pairwise(all, stored);
}

}  // namespace lastbit
