// The softmax denominator l, summed in the order that a kernel's threads sum it.
#pragma once

#include <span>
#include <vector>

#include "emulator/attention/operands.h"
#include "emulator/attention/softmax_steps.h"

namespace lastbit {

using MultiplyFunction = void (*)(const TileProduct&, float*);

class RowSum {
 public:
  RowSum(const Recipe& recipe, const Instruction& instruction, MultiplyFunction multiply);

  // l = l * factor + the sum of a tile's weights, which are laid out [key][kTileRows].
  void Update(const Lanes& factor, std::span<const float> weights);

  void Scale(const Lanes& factor);

  // Sets the l that it starts from.
  void Start(const Lanes& sum) { sums_[0] = sum; }

  Lanes Total() const;

 private:
  // Fills `terms_` with what one lane of one warp adds.
  void CollectTerms(std::span<const float> weights, int warp, int lane);
  void AddWithMatrixUnit(std::span<const float> weights, int group, Lanes& sum) const;
  void Fold(const Lanes& factor, std::span<Lanes> terms, Reduction order, Lanes& sum) const;

  const Recipe& recipe_;
  Instruction instruction_;
  MultiplyFunction multiply_;
  int group_keys_;
  int groups_;
  int warps_;
  int lanes_;
  std::vector<float> ones_;
  std::vector<Lanes> sums_;  // [warp][lane], or one for all if they are added in every tile.
  std::vector<Lanes> terms_;
};

}  // namespace lastbit
