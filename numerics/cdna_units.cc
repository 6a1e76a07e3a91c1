#include "numerics/cdna_units.h"

#include <array>
#include <cfloat>
#include <cmath>

namespace lastbit {
namespace {

constexpr int kNoProduct = -400;  // Below the exponent of every product.

float Flushed(float x) { return std::fabs(x) < FLT_MIN ? std::copysign(0.0F, x) : x; }

// To a multiple of 2^quantum, toward minus infinity.
double Down(double x, int quantum) { return std::floor(x * Pow2(-quantum)) * Pow2(quantum); }

struct ProductSum {
  double value = 0;
  int exponent = kNoProduct;  // The largest among the nonzero products, even if they cancel.
};

ProductSum SumProducts(const Format& operands, std::span<const float> a, std::span<const float> b,
                       size_t first, size_t stride) {
  ProductSum sum;
  for (size_t k = first; k < a.size(); k += stride) {
    if (a[k] == 0 || b[k] == 0) continue;
    sum.exponent =
        std::max(sum.exponent, operands.StoredExponent(a[k]) + operands.StoredExponent(b[k]));
  }
  const double quantum = Pow2(sum.exponent - kCdna3TermBits);
  for (size_t k = first; k < a.size(); k += stride) {
    sum.value += std::trunc(double{a[k]} * b[k] / quantum) * quantum;
  }
  return sum;
}

// The sum of the terms that are not finite, or 0. A product from 2^128 up counts as infinite.
double SpecialTerms(std::span<const float> a, std::span<const float> b, float c) {
  double sum = std::isfinite(c) ? 0 : c;
  for (size_t k = 0; k < a.size(); ++k) {
    const double product = double{a[k]} * b[k];
    if (!(std::fabs(product) < Pow2(128))) sum += product * INFINITY;
  }
  return sum;
}

}  // namespace

float Cdna2Block(const Format& operands, std::span<const float> a, std::span<const float> b,
                 float c) {
  const auto normal = [](float x, double smallest) { return std::fabs(x) < smallest ? 0.0F : x; };
  std::array<float, kCdna2BlockLength> p{};
  for (size_t k = 0; k < a.size(); ++k) {
    p[k] = Flushed(normal(a[k], operands.MinNormal()) * normal(b[k], operands.MinNormal()));
  }
  const float products = Flushed(Flushed(p[0] + p[1]) + Flushed(p[2] + p[3]));
  const float sum = Flushed(normal(c, FLT_MIN) + products);
  return std::isnan(sum) ? kGpuNan : sum;
}

float Cdna3Block(const Format& operands, std::span<const float> a, std::span<const float> b,
                 float c) {
  if (const double special = SpecialTerms(a, b, c); special != 0) {
    return std::isnan(special) ? kGpuNan : static_cast<float>(special);
  }
  const bool fp8 = operands.Bits() == 8;
  ProductSum products = SumProducts(operands, a, b, 0, fp8 ? 2 : 1);
  if (fp8) {
    const ProductSum odd = SumProducts(operands, a, b, 1, 2);
    products.exponent = std::max(products.exponent, odd.exponent);
    const int quantum = products.exponent - kCdna3TermBits;
    products.value = Down(products.value, quantum) + Down(odd.value, quantum);
  }
  const int top = std::max(products.exponent, kFp32.StoredExponent(c));
  const bool c_is_lost = fp8 && kFp32.StoredExponent(c) < top - kCdna3TermBits - 1;
  const double sum = Down(products.value, top - kCdna3ProductSumBits) +
                     (c_is_lost ? 0 : Down(c, top - kCdna3TermBits));
  if (sum == 0) return 0;
  return RoundTo(Down(sum, kFp32.StoredExponent(sum) - kCdna3TotalBits), kFp32,
                 Rounding::kNearestEven, Overflow::kNonFinite);
}

}  // namespace lastbit
