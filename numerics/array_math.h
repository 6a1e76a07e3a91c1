// fp32 arithmetic over whole arrays, vectorised. Each product and sum is rounded once.
#pragma once

#include <span>

namespace lastbit {

// sums = fma(values, factor, sums). The two may be the same array.
void FmaArray(std::span<const float> values, float factor, std::span<float> sums);

// values *= factor.
void ScaleArray(std::span<float> values, float factor);

// Subnormals become zeros of the same sign.
void FlushArray(std::span<float> values);

// values = Ex2Ftz(values), or Ex2(values) if subnormal results are kept.
void Ex2Array(std::span<float> values, bool keep_subnormals);

}  // namespace lastbit
