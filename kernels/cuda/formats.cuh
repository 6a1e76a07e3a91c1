// How each cache format becomes matrix operands, exactly, and how a block is sized for it.
//
// Stored bytes are read as matrices of 16-bit units, each of which holds kPack elements. A word
// that ldmatrix gives a lane widens to kPack operand registers, in one of two ways:
// - WidenKeys takes two units of one key. Register i holds two of its dimensions, and a query must
//   put its dimension d at the matching `Place(d)` among every 32.
// - WidenValues takes the same unit of two keys. Register i holds element i of both.
#pragma once

#include <type_traits>

#include "cuda/ptx.cuh"
#include "mla/problem.h"

namespace lastbit::kernels {

template <int kCount>
struct Registers {
  uint32_t at[kCount];
};

// Keys that are stored in the operand type.
template <class Type>
struct PlainCache {
  using Operand = Type;
  static constexpr int kPack = 1;
  static constexpr int kStages = 2;
  static constexpr int kLoadWarps = 4;
  static constexpr int kScoreTeams = 1;

  __device__ static constexpr int Place(int d) { return d; }
  __device__ static Registers<1> WidenKeys(uint32_t word) { return {word}; }
  __device__ static Registers<1> WidenValues(uint32_t word) { return {word}; }
};

template <class Type>
struct E4m3Cache {
  using Operand = Type;
  static constexpr int kPack = 2;
  static constexpr int kStages = 4;
  static constexpr int kLoadWarps = 2;
  static constexpr int kScoreTeams = 2;

  // Only the order within a step of 16 changes, which has no effect on the result.
  __device__ static constexpr int Place(int d) {
    return d / 16 * 16 + d % 16 / 4 * 2 + d % 4 / 2 * 8 + d % 2;
  }

  __device__ static Registers<2> WidenKeys(uint32_t word) {
    const uint2 halves = Fp16::FromE4m3(word);
    if constexpr (std::is_same_v<Operand, Fp16>) return {halves.x, halves.y};
    return {ToBf16(halves.x), ToBf16(halves.y)};
  }

  __device__ static Registers<2> WidenValues(uint32_t word) {
    if constexpr (std::is_same_v<Operand, Fp16>) return WidenKeys(PickBytes(word, 0x3120));
    return {FiniteToBf16(PickBytes(word, 0xa280)), FiniteToBf16(PickBytes(word, 0xb391))};
  }

 private:
  // Four significant bits fit in the upper half of a float, which is a bf16.
  __device__ static uint32_t ToBf16(uint32_t halves) {
    return __byte_perm(__float_as_uint(Fp16::ToFloat(halves)),
                       __float_as_uint(Fp16::ToFloat(halves >> 16)), 0x7632);
  }

  // Moves two sign-extended codes into bf16's fields, where they are worth 2^-120 of their values.
  // NaN becomes 480, but a NaN value has already made its key's score NaN.
  __device__ static uint32_t FiniteToBf16(uint32_t codes) {
    constexpr uint32_t kTwoTo120 = 0x7b807b80;
    return Bf16::Multiply(codes << 4 & 0x87f087f0, kTwoTo120);
  }
};

struct Mxfp4Cache {
  using Operand = Bf16;
  static constexpr int kPack = 4;
  static constexpr int kStages = 6;
  static constexpr int kLoadWarps = 2;
  static constexpr int kScoreTeams = 2;

  // Of every 32 dimensions, those with d mod 4 < 2 make the first step and the others the second.
  __device__ static constexpr int Place(int d) {
    return d / 32 * 32 + d % 32 / 8 * 2 + d % 4 * 8 + d % 8 / 4;
  }

  // An e2m1 code with its sign at bit 15 and its other bits at 8 to 6 is a bf16 worth 2^-126 of
  // its value, 0.5 becoming subnormal. Moving a byte's two magnitudes six places away from
  // their signs leaves each code one rotation from there. `Scale` finishes the job.
  __device__ static Registers<4> WidenKeys(uint32_t word) {
    constexpr uint32_t kFields = 0x81c081c0;
    const uint32_t moved = __funnelshift_r(word, word, 6);
    const uint32_t low = SelectBits(0x00880088, word, moved);
    const uint32_t high = SelectBits(0x88008800, word, moved);
    return {__funnelshift_l(low, low, 12) & kFields, __funnelshift_l(low, low, 8) & kFields,
            high << 4 & kFields, high & kFields};
  }
  __device__ static Registers<4> WidenValues(uint32_t word) { return WidenKeys(word); }

  // The bf16 of 2^126 times an E8M0 scale. Above kLargestSmallScale it overflows into the sign.
  __device__ static uint16_t Factor(uint32_t scale) { return (scale + 126) << 7; }
  static constexpr uint32_t kLargestSmallScale = 128;

  // Multiplies by a pair of factors. Large scales take two products, and give the same bits.
  template <bool kLarge>
  __device__ static void Scale(Registers<4>& codes, uint32_t factors) {
    constexpr uint32_t kTwoTo126 = 0x7e807e80;
    constexpr uint32_t kTwoToMinus127 = 0x00400040;
    if constexpr (kLarge) factors = __vmaxu2(factors - 126 * 0x00800080, kTwoToMinus127);
#pragma unroll
    for (uint32_t& pair : codes.at) {
      pair = Bf16::Multiply(kLarge ? Bf16::Multiply(pair, kTwoTo126) : pair, factors);
    }
  }
};

template <class Cache>
inline constexpr bool kBlockScaled = std::is_same_v<Cache, Mxfp4Cache>;

}  // namespace lastbit::kernels
