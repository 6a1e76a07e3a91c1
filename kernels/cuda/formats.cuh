// How a warp turns 16 stored keys into matrix operands, 32 dimensions at a time. Widening is exact.
//
// A matrix step covers 16 consecutive dimensions, but the order within a step does not change the
// result, so each format takes the order that costs least: `Dimension(k)` is the dimension in
// place k. Lane 4g + t supplies places 2t, 2t+1 and 2t+8, 2t+9 of key g, then of key g + 8.
#ifndef LASTBIT_KERNELS_CUDA_FORMATS_CUH_
#define LASTBIT_KERNELS_CUDA_FORMATS_CUH_

#include <type_traits>

#include "cuda/ptx.cuh"
#include "mla/problem.h"

namespace lastbit::kernels {

inline constexpr int kStep = 16;
inline constexpr int kVectorBytes = 16;

// Rows in shared memory are an odd number of vectors apart, so that eight of them cover all banks.
constexpr int PaddedStride(int bytes) {
  return ((bytes + kVectorBytes - 1) / kVectorBytes | 1) * kVectorBytes;
}

// The offset that a lane names to move one step of 16 keys in the order above.
__device__ inline int KeyMatrixOffset(int lane, int stride) {
  return (lane % 8 + lane / 16 * 8) * stride + lane / 8 % 2 * kVectorBytes;
}

struct TwoSteps {
  uint32_t step[2][4];
};

// Keys that are stored in the operand type.
template <class Type>
struct PlainCache {
  using Operand = Type;
  static constexpr bool kWidened = false;
  static constexpr bool kBlockScaled = false;
  static constexpr int kKeyBytes = 2 * kKeyWidth;
  static constexpr int kStride = PaddedStride(kKeyBytes);
  static constexpr int kStages = 2;
  __host__ __device__ static constexpr int Dimension(int k) { return k; }

  using Raw = TwoSteps;
  __device__ PlainCache(const uint8_t* keys, int lane) : row_(keys + KeyMatrixOffset(lane, kStride)) {}
  __device__ Raw Fetch(int block) const {
    Raw raw;
    LoadMatrices(raw.step[0], row_ + 64 * block);
    LoadMatrices(raw.step[1], row_ + 64 * block + 32);
    return raw;
  }
  __device__ static TwoSteps Widen(const Raw& raw) { return raw; }

 private:
  const uint8_t* row_;
};

template <class Operand>
__device__ inline uint32_t WidenE4m3(uint16_t pair) {
  const uint32_t halves = Fp16::FromE4m3(pair);
  if constexpr (std::is_same_v<Operand, Fp16>) return halves;
  // Four significant bits fit in the upper half of a float, which is a bf16.
  return __byte_perm(__float_as_uint(Fp16::ToFloat(halves)),
                     __float_as_uint(Fp16::ToFloat(halves >> 16)), 0x7632);
}

template <class Type>
struct E4m3Cache {
  using Operand = Type;
  static constexpr bool kWidened = true;
  static constexpr bool kBlockScaled = false;
  static constexpr int kKeyBytes = kKeyWidth;
  static constexpr int kStride = PaddedStride(kKeyBytes);
  static constexpr int kStages = 2;
  __host__ __device__ static constexpr int Dimension(int k) {
    return k % 8 / 2 * 4 + k / 8 * 2 + k % 2;
  }

  struct Raw {
    uint32_t words[4];
  };
  __device__ E4m3Cache(const uint8_t* keys, int lane) : row_(keys + KeyMatrixOffset(lane, kStride)) {}
  __device__ Raw Fetch(int block) const {
    Raw raw;
    LoadMatrices(raw.words, row_ + 32 * block);
    return raw;
  }
  __device__ static TwoSteps Widen(const Raw& raw) {
    TwoSteps steps;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      steps.step[i % 2][i / 2 * 2] = WidenE4m3<Operand>(raw.words[i]);
      steps.step[i % 2][i / 2 * 2 + 1] = WidenE4m3<Operand>(raw.words[i] >> 16);
    }
    return steps;
  }

 private:
  const uint8_t* row_;
};

// In shared memory a key's elements are followed by the aligned words that hold its scales, and
// then by a byte that says where in the first word they start.
struct Mxfp4Cache {
  using Operand = Bf16;
  static constexpr bool kWidened = true;
  static constexpr bool kBlockScaled = true;
  static constexpr int kKeyBytes = kKeyWidth / 2;
  static constexpr int kScaleWords = 6;
  static constexpr int kSkewAt = kKeyBytes + 4 * kScaleWords;
  static constexpr int kStride = PaddedStride(kSkewAt + 1);
  static constexpr int kStages = 4;
  __host__ __device__ static constexpr int Dimension(int k) {
    return k % 8 / 2 * 4 + k % 2 * 2 + k / 8;
  }

  struct Raw {
    uint32_t nibbles[2][2];  // [key][step], four in each
    uint32_t scale[2];
  };
  __device__ Mxfp4Cache(const uint8_t* keys, int lane) {
    const uint8_t* key = keys + lane / 4 * kStride;
    elements_ = reinterpret_cast<const uint16_t*>(key) + lane % 4;
    for (int i = 0; i < 2; ++i, key += 8 * kStride) scales_[i] = key + kKeyBytes + key[kSkewAt];
  }
  __device__ Raw Fetch(int block) const {
    Raw raw;
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const uint16_t* elements = elements_ + key * 8 * kStride / 2 + 8 * block;
      raw.nibbles[key][0] = elements[0];
      raw.nibbles[key][1] = elements[4];
      raw.scale[key] = scales_[key][block];
    }
    return raw;
  }

  // An e2m1 code with its sign at bit 15 and its other bits at 8 to 6 is a bf16 worth 2^-126 of
  // its value, 0.5 becoming subnormal. One product undoes that, and a second applies the scale.
  __device__ static TwoSteps Widen(const Raw& raw) {
    constexpr uint32_t kCodeBits = 0x81c081c0;
    constexpr uint32_t kTwoTo126 = 0x7e807e80;
    constexpr uint32_t kExponentOne = 0x00800080;
    constexpr uint32_t kTwoToMinus127 = 0x00400040;
    TwoSteps steps;
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const uint32_t scale = max(raw.scale[key] * kExponentOne, kTwoToMinus127);
      // Each half holds a byte of step 0 under a byte of step 1. Moving a byte's two signs six
      // places away from their magnitudes leaves each code one shift from home.
      const uint32_t word = __byte_perm(raw.nibbles[key][0], raw.nibbles[key][1], 0x5140);
      const uint32_t low = SelectBits(0x00ff00ff, word, word << 6);
      const uint32_t high = SelectBits(0xfe00fe00, word, word >> 6);
      const uint32_t codes[4] = {low << 6, low << 2, high << 4, high};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        steps.step[i / 2][2 * key + i % 2] =
            Bf16::Multiply(Bf16::Multiply(codes[i] & kCodeBits, kTwoTo126), scale);
      }
    }
    return steps;
  }

 private:
  const uint16_t* elements_;
  const uint8_t* scales_[2];
};

}  // namespace lastbit::kernels

#endif  // LASTBIT_KERNELS_CUDA_FORMATS_CUH_
