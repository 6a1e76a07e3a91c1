// AMD's MFMA units, one block at a time. They match published probes; lastbit has not run on one.
// NaN payloads and the sign of a zero result are not established.
#pragma once

#include <span>

#include "numerics/format.h"

namespace lastbit {

inline constexpr int kCdna2BlockLength = 4;

// c + ((p0 + p1) + (p2 + p3)) in fp32, to nearest even. Subnormal operands, products and sums all
// become zero. This is the fp16 instruction and the `_1k` bf16 one.
float Cdna2Block(const Format& operands, std::span<const float> a, std::span<const float> b,
                 float c);

// The fraction bits that CDNA3 keeps of each term, below the exponent that it aligns to.
inline constexpr int kCdna3TermBits = 24;        // Of each product, and of c.
inline constexpr int kCdna3ProductSumBits = 32;  // Of the products' sum, when c joins it.
inline constexpr int kCdna3TotalBits = 31;       // Of the total, before it is rounded to fp32.

constexpr int Cdna3BlockLength(const Format& operands) { return operands.Bits() == 16 ? 8 : 16; }

// Products are chopped and summed first, fp8 ones as an even and an odd half. Every later cut is
// toward minus infinity, so negating the inputs does not always negate the result.
float Cdna3Block(const Format& operands, std::span<const float> a, std::span<const float> b,
                 float c);

}  // namespace lastbit
