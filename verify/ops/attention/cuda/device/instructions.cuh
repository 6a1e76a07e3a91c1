// All that the judge's kernels use of CUDA. tests/cuda_judge/ has a stand-in.
#pragma once

#include <cstdint>

#define LASTBIT_KERNEL(name, threads, blocks_on_a_processor)                         \
  extern "C" __global__ __launch_bounds__(threads, blocks_on_a_processor) void name( \
      const __grid_constant__ Wave wave)
#define LASTBIT_UNROLL _Pragma("unroll")
#define LASTBIT_DO_NOT_UNROLL _Pragma("unroll 1")

namespace lastbit::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// The masks tell the compiler that these are not negative, which makes dividing them a shift.
inline int ThreadIndex() { return threadIdx.x & 0x3FF; }
inline int BlockIndex() { return blockIdx.x & 0x7FFFFFFF; }
inline void SyncBlock() { __syncthreads(); }
// The same for warps that come to it at different places in the code.
inline void SyncTeams() { asm volatile("barrier.sync 0;" : : : "memory"); }
// It is also a barrier.
inline bool AnyInBlock(bool vote) { return __syncthreads_or(vote) != 0; }
inline void SyncWarp() { __syncwarp(); }

// A block has one of each type, which starts out undefined.
template <typename T>
T& Shared() {
  __shared__ __align__(16) char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

// In global memory, and aligned as T is.
template <typename T>
T Load(const void* from) {
  __builtin_assume(__isGlobal(from));
  return *static_cast<const T*>(from);
}
template <typename T>
void Store(void* to, const T& value) {
  *static_cast<T*>(to) = value;
}

// Into the second-level cache.
inline void Prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" : : "l"(from)); }

// Into the processor's own.
inline void PrefetchNear(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" : : "l"(from));
}

// Starts to copy 16 bytes from global to shared memory, or zeros if they are not `present`.
inline void StartCopy(void* to, const void* from, bool present) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}
// Waits for the thread's own.
inline void FinishCopies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// These two are within 2^-22 or 2 ulp, and take subnormal numbers for zeros.
inline float RoughInverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float RoughLog2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
T Shuffle(T value, int lane) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
  LASTBIT_UNROLL
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
  memcpy(&value, &words, sizeof value);
  return value;
}
inline uint32_t Ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
inline uint32_t WarpMax(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }

inline uint32_t CeilToUnsigned(float x) { return __float2uint_ru(x); }
inline uint32_t LargerHalves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

inline void AtomicAdd(uint32_t* to, uint32_t value) { atomicAdd(to, value); }
inline void AtomicMax(uint32_t* to, uint32_t value) { atomicMax(to, value); }
inline float AtomicExchange(float* to, float value) { return atomicExch(to, value); }

inline float FromFp16(uint16_t code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
}

// To nearest even, and to infinity beyond the range.
inline float RoundToHalf(float value, bool bf16) {
  uint16_t code;
  if (bf16) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return __uint_as_float(uint32_t{code} << 16);
  }
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return FromFp16(code);
}

// d += a b, for 16 by 8 times 8 by 8. With g = lane / 4 and t = lane % 4, a lane holds
//   of a: [g][t], [g + 8][t], [g][t + 4], [g + 8][t + 4]
//   of b: [t][g], [t + 4][g]
//   of d: [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]
inline void MultiplyAdd(double (&d)[4], const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
  LASTBIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
                 : "d"(a[i]), "d"(b[i / 2]));
  }
#endif
}

// The same for operands that are TF32 numbers.
inline void MultiplyAdd(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

// The same with two bf16 numbers in the place of each operand, and so for 16 by 16 times 16 by 8.
inline void MultiplyAdd(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace lastbit::cuda
