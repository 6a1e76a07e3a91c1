#include "numerics/cuda_math.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "numerics/format.h"
#include "numerics/special_functions.h"

namespace lastbit {
namespace {

constexpr float Word(uint32_t bits) { return std::bit_cast<float>(bits); }

// x = (1 + offset) * 2^exponent.
struct Reduced {
  float offset;
  float exponent;
};

// `lowest` is the least value that 1 + offset may take.
Reduced Reduce(float x, float lowest) {
  const bool subnormal = x < FLT_MIN;
  const auto bits = std::bit_cast<int32_t>(subnormal ? x * 0x1p23F : x);
  const int32_t exponent = (bits - std::bit_cast<int32_t>(lowest)) >> 23;
  return {std::bit_cast<float>(bits - exponent * (1 << 23)) - 1,
          static_cast<float>(exponent - (subnormal ? 23 : 0))};
}

template <size_t kCount>
float Horner(const std::array<uint32_t, kCount>& highest_first, float x) {
  float sum = 0;
  for (const uint32_t coefficient : highest_first) sum = std::fma(sum, x, Word(coefficient));
  return sum;
}

bool IsOrdinary(float x) { return x > 0 && std::isfinite(x); }
float LogOfSpecial(float x) { return x == 0 ? -INFINITY : x > 0 ? x : kGpuNan; }

}  // namespace

float CudaExpf(float x) {
  if (std::isnan(x)) return kGpuNan;
  constexpr float kLog2eOver252 = Word(0x3BBB989D);
  constexpr float kLog2eTail = Word(0x32A57060);
  // floor(x * log2(e)), roughly, held to [-126, 126].
  const double share = std::clamp(std::fma(x, kLog2eOver252, 0.5F), 0.0F, 1.0F);
  const auto whole = static_cast<float>(std::floor(share * 252) - 126);
  const float rest = std::fma(x, kLog2eTail, std::fma(x, std::numbers::log2e_v<float>, -whole));
  return Ex2Ftz(rest) * static_cast<float>(Pow2(static_cast<int>(whole)));
}

float CudaLogf(float x) {
  if (!IsOrdinary(x)) return LogOfSpecial(x);
  constexpr std::array<uint32_t, 9> kCoefficients = {0xBE055027, 0x3E1039F6, 0xBDF8CDCC,
                                                     0x3E0F2955, 0xBE2AD8B9, 0x3E4CED0B,
                                                     0xBE7FFF22, 0x3EAAAA78, 0xBF000000};
  const auto [offset, exponent] = Reduce(x, 2.0F / 3);
  const float log1p = std::fma(offset * Horner(kCoefficients, offset), offset, offset);
  return std::fma(exponent, std::numbers::ln2_v<float>, log1p);
}

float CudaLog2f(float x) {
  if (!IsOrdinary(x)) return LogOfSpecial(x);
  constexpr std::array<uint32_t, 10> kCoefficients = {
      0x3DC6B27F, 0xBE2C7F30, 0x3E2FCF2A, 0xBE374E43, 0x3E520BF4,
      0xBE763C8B, 0x3E93BF99, 0xBEB8AA49, 0x3EF6384A, 0xBF38AA3B};
  const auto [offset, exponent] = Reduce(x, std::numbers::sqrt2_v<float> / 2);
  const float higher_terms = offset * (offset * Horner(kCoefficients, offset));
  return exponent + std::fma(offset, std::numbers::log2e_v<float>, higher_terms);
}

}  // namespace lastbit
