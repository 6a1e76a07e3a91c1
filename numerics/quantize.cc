#include "numerics/quantize.h"

#include <cfloat>
#include <cmath>

#include "numerics/convert.h"

namespace lastbit {
namespace {

template <typename ScaleOf>
Quantized Quantize(std::span<const float> values, const Format& to, size_t group,
                   const ScaleOf& scale_of) {
  if (to.Bits() > 8 || to == kE8m0) Refuse("cannot quantise to {}: use fp8 or e2m1", to.name);
  if (group == 0) Refuse("a quantisation group cannot be empty");
  Quantized result;
  result.codes.reserve(values.size());
  for (size_t first = 0; first < values.size(); first += group) {
    const auto members = values.subspan(first, std::min(group, values.size() - first));
    const float largest = LargestMagnitude(members);
    if (std::isinf(largest)) Refuse("cannot quantise NaN or infinity (group {})", first / group);
    const float scale = result.scales.emplace_back(scale_of(largest));
    for (const float value : members) {
      result.codes.push_back(Round(value / scale, to, Rounding::kNearestEven, Overflow::kSaturate));
    }
  }
  return result;
}

bool DoublesScale(double significand, const Format& element, MxScale rule) {
  switch (rule) {
    case MxScale::kFloor:
      return false;
    case MxScale::kRoundUp:
      return significand * Pow2(ExponentOf(element.Max())) > element.Max();
    case MxScale::kEven:
      return significand >= 2 - element.UnitRoundoff();
    case MxScale::kCeil:
      return significand > 1;
  }
  return false;
}

}  // namespace

Quantized QuantizeGroups(std::span<const float> values, const Format& to, size_t group,
                         Fp8Scale rule) {
  return Quantize(values, to, group, [&](float largest) {
    const float scale = std::max(largest / static_cast<float>(to.Max()), FLT_MIN);
    const auto below = static_cast<float>(Pow2(ExponentOf(scale)));
    return rule == Fp8Scale::kPowerOfTwo && scale > below ? 2 * below : scale;
  });
}

Quantized QuantizeTensor(std::span<const float> values, const Format& to, Fp8Scale rule) {
  return QuantizeGroups(values, to, std::max<size_t>(values.size(), 1), rule);
}

uint8_t MxScaleCode(float largest_magnitude, const Format& element, MxScale rule) {
  if (largest_magnitude == 0) return 0;
  const int exponent = ExponentOf(largest_magnitude);
  const bool doubled = DoublesScale(largest_magnitude / Pow2(exponent), element, rule);
  const int scale_exponent = exponent - ExponentOf(element.Max()) + (doubled ? 1 : 0);
  return std::clamp(scale_exponent, -kE8m0.bias, kE8m0.bias) + kE8m0.bias;
}

Quantized QuantizeMx(std::span<const float> values, const Format& element, MxScale rule) {
  return Quantize(values, element, kMxBlock, [&](float largest) {
    return Decode(MxScaleCode(largest, element, rule), kE8m0);
  });
}

std::vector<uint8_t> PackNibbles(std::span<const uint8_t> codes) {
  std::vector<uint8_t> packed((codes.size() + 1) / 2);
  for (size_t i = 0; i < codes.size(); ++i) packed[i / 2] |= codes[i] << (i % 2 * 4);
  return packed;
}

}  // namespace lastbit
