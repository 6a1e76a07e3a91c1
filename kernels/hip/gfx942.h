// The gfx942 instructions that the HIP kernel uses, one function each.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>

namespace lastbit::kernels {

__device__ inline float Exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ inline float Log2(float x) { return __builtin_amdgcn_logf(x); }
__device__ inline float Reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

__device__ inline void SyncBlock() { __syncthreads(); }
__device__ inline float ShuffleXor(float value, int distance) {
  return __shfl_xor(value, distance);
}

// Widens four e4m3fnuz codes.
__device__ inline void FnuzToFloats(uint32_t codes, float (&values)[4]) {
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(codes, false);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(codes, true);
  values[0] = low[0];
  values[1] = low[1];
  values[2] = high[0];
  values[3] = high[1];
}

// d += a * b for 16x16 bf16 matrices. Lane 16q + i supplies places 4q to 4q + 3 of row i of `a` and
// of column i of `b`, and holds rows 4q to 4q + 3 of column i of `d`.
__device__ inline void Mfma(float (&d)[4], uint64_t a, uint64_t b) {
  using Operand = short __attribute__((ext_vector_type(4)));
  using Result = float __attribute__((ext_vector_type(4)));
  const Result result = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
      __builtin_bit_cast(Operand, a), __builtin_bit_cast(Operand, b),
      Result{d[0], d[1], d[2], d[3]}, 0, 0, 0);
  for (int i = 0; i < 4; ++i) d[i] = result[i];
}

}  // namespace lastbit::kernels
