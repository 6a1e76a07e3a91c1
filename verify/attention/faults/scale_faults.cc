// The softmax scale, and the scales of quantised operands.
#include <numbers>

#include "verify/attention/faults/defect.h"

namespace lastbit {
namespace {

void DropScales(RowSource& source) {
  for (RowPart& part : source.parts) {
    if (part.scale) part.scale = 1;
  }
}

void DefaultScale(const Scene& scene, Defect& defect) {
  const double width = defect.Is("width") ? scene.problem.qk_width : defect.Number();
  defect.problem.sm_scale = 1 / std::sqrt(width);
}

void InexactScale(const Scene& /*scene*/, Defect& defect) {
  double& scale = defect.problem.sm_scale;
  if (defect.Is("bf16") || defect.Is("fp16")) {
    scale =
        RoundTo(scale, FormatNamed(defect.variant), Rounding::kNearestEven, Overflow::kSaturate);
  } else {
    scale *= defect.Is("high") ? 1 + 0x1p-7 : 1 - 0x1p-7;
  }
}

void DropCacheScale(const Scene& /*scene*/, Defect& defect) {
  if (!defect.Is("scores")) DropScales(defect.problem.values);
  DropScales(defect.problem.keys);
  if (!defect.Is("scores")) return;
  for (RowPart& part : defect.problem.values.parts) part.tensor = "values";
}

void MismatchValueScale(const Scene& scene, Defect& defect) {
  const std::optional<float> scale = scene.problem.values.parts.front().scale;
  if (!scale) return;
  for (RowPart& part : defect.problem.values.parts) {
    part.tensor = "values";  // No longer the leading part of the keys.
    if (part.scale) part.scale = defect.Is("dropped") ? 1 : *part.scale * *scale;
  }
}

void ScaleUnquantized(const Scene& scene, Defect& defect) {
  const auto apply = [&](RowSource& source, std::string_view name) {
    const Tensor* scale = scene.source.Find(name);
    if (scale == nullptr || scale->Size() != 1) return;
    for (RowPart& part : source.parts) {
      if (part.format.Bits() > 8) part.scale = ReadFloats(*scale, name).front();
    }
  };
  apply(defect.problem.queries, "q_scale");
  apply(defect.problem.keys, "kv_scale");
  apply(defect.problem.values, "kv_scale");
}

}  // namespace

std::vector<AttentionFault> ScaleFaults() {
  using enum FaultPlace;
  return {
      {.name = "softmax-scale-default",
       .place = kRecipe,
       .wrong = "Scores are scaled by 1/sqrt of a head width, whatever sm_scale says.",
       .exposed_by = "A scale that is no such default, and scores that are not flat.",
       .variants = {"width", "192", "128", "512"},
       .plant = DefaultScale},
      {.name = "exp2-without-log2e",
       .place = kRecipe,
       .wrong = "Scores go into exp2 without the factor log2(e).",
       .exposed_by = "Scores that are not flat.",
       .plant = [](const Scene&, Defect& defect) { defect.problem.sm_scale *= std::numbers::ln2; }},
      {.name = "softmax-scale-inexact",
       .place = kRecipe,
       .wrong = "The softmax scale is off by 1/128, or is rounded to 16 bits.",
       .exposed_by = "Widely spread scores, or an LSE far from 0.",
       .variants = {"high", "low", "bf16", "fp16"},
       .plant = InexactScale},
      {.name = "kv-scale-dropped",
       .place = kLayout,
       .wrong = "The scale of an fp8 cache is taken to be 1.",
       .exposed_by = "A cache scale other than 1.",
       .variants = {"both", "scores"},
       .path = KernelPath::kScaled,
       .plant = DropCacheScale},
      {.name = "v-scale-mismatch",
       .place = kLayout,
       .wrong = "Scores get the cache's scale, but values get none, or get it twice.",
       .exposed_by = "A cache scale other than 1. The LSE stays right.",
       .variants = {"dropped", "twice"},
       .path = KernelPath::kScaled,
       .plant = MismatchValueScale},
      {.name = "q-scale-dropped",
       .place = kLayout,
       .wrong = "The scale of fp8 queries is taken to be 1.",
       .exposed_by = "A query scale other than 1, and scores that are not flat.",
       .path = KernelPath::kFp8,
       .plant = [](const Scene&, Defect& defect) { DropScales(defect.problem.queries); }},
      {.name = "scale-on-unquantised",
       .place = kLayout,
       .wrong = "Scales meant for fp8 operands are applied to 16-bit ones.",
       .exposed_by = "A 16-bit cache that comes with a scale other than 1.",
       .path = KernelPath::kScaled,
       .contract = "generic-strict",
       .plant = ScaleUnquantized},
  };
}

}  // namespace lastbit
