// The oracle's vector loops. They share no arithmetic with the emulator's.
#pragma once

#include <cstddef>
#include <span>

namespace lastbit {

// sums[column][lane] += left[k][lane] * right[column * column_stride + k * depth_stride], by one
// FMA for each k in ascending order. `lanes` is a multiple of 16.
struct LaneProduct {
  int lanes;
  int depth;
  int columns;
  ptrdiff_t column_stride;
  ptrdiff_t depth_stride;
};

void MultiplyAdd(const LaneProduct& shape, const double* left, const double* right, double* sums);
void MultiplyAdd(const LaneProduct& shape, const float* left, const float* right, float* sums);

// exact[i] = values[i] * scales[i], which a double holds exactly, and then values[i] = |exact[i]|.
// `scales` may be null. Returns the largest magnitude, or infinity if one is not finite.
float Widen(std::span<float> values, const float* scales, double* exact);

// The same in one pass over stored bf16 codes, with no scales. `magnitudes` has a multiple of 16
// elements.
float WidenBf16(const std::byte* codes, std::span<float> magnitudes, double* exact);

void Square(std::span<float> values);

// e^x in place, for x <= 0, within 2 ulp. Gives 0 below -700.
void ExpInPlace(std::span<double> values);

}  // namespace lastbit
