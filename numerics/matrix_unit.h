// What a GPU's matrix instructions compute for one output element: c + sum a[k] * b[k], in fp32.
#pragma once

#include <optional>
#include <span>

#include "numerics/format.h"

namespace lastbit {

enum class MatrixUnit {
  kIeee,         // No matrix unit: one fp32 FMA a product, in order.
  kAmpere,       // mma.sync
  kAda,          // mma.sync
  kHopperMma,    // mma.sync on Hopper and B200, which runs fp8 on the fp16 unit.
  kHopperWgmma,  // wgmma, which keeps 13 fraction bits with fp8 operands.
  kBlackwell,    // tcgen05
  kCdna2,        // MFMA
  kCdna3,        // MFMA
  kHopperMmaK8,  // mma.sync.m16n8k8, whose 16-bit blocks are half as long.
};
constexpr auto NamesOf(MatrixUnit) {
  return Names("ieee", "ampere", "ada", "hopper-mma", "hopper-wgmma", "blackwell", "cdna2", "cdna3",
               "hopper-mma-k8");
}

// How NVIDIA's units add a block of exact products to c. With E the largest exponent among the
// nonzero terms, each term is chopped to a multiple of 2^(E - kept_bits), all are added exactly,
// and the sum is chopped to result_bits fraction bits. A product's exponent is the sum of its
// operands' stored exponents: it is not normalised.
struct BlockRule {
  int length;
  int kept_bits;
  int result_bits;
  int exponent_floor;  // E is never lower.
};

// The rule, if `unit` treats `operands` as a plain chain of such blocks.
std::optional<BlockRule> BlockRuleOf(MatrixUnit unit, const Format& operands);

// One exact term of a block. A zero has no exponent.
struct BlockTerm {
  double value;
  std::optional<int> exponent;
};

// c plus one block of terms.
float AddBlock(const BlockRule& rule, std::span<const BlockTerm> terms, float c);

// Whether `unit` has an instruction for `operands`.
bool HasInstruction(MatrixUnit unit, const Format& operands);

// How many products join c at a time. Refuses a unit that has no instruction for `operands`.
int InstructionLength(MatrixUnit unit, const Format& operands);

// The slow, obvious model. `a` and `b` hold values of the format `operands`; a short last block
// counts as padded with zeros. Refuses a unit that has no model for that format.
float Dot(MatrixUnit unit, const Format& operands, std::span<const float> a,
          std::span<const float> b, float c);

}  // namespace lastbit
