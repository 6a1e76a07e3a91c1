// What a recipe feeds its matrix unit: formats, scales, and the rows of one tile at a time.
#pragma once

#include <algorithm>
#include <span>

#include "emulator/attention/problem.h"
#include "emulator/attention/recipe.h"
#include "emulator/attention/softmax_steps.h"
#include "support/simd.h"

namespace lastbit {

struct Instruction {
  MatrixUnit unit;
  Format operands;
};

// The recipe's choices, settled for the types of one problem and the scales of one KV head.
struct OperandPlan {
  OperandPlan(const AttentionProblem& problem, const Recipe& recipe, int kv_head = 0);

  Instruction scores;
  Instruction values;
  Format weights;
  Format dequantized;  // What a scaled cache is rounded to.
  Dequantization form;
  bool folds_query_scale;
  bool folds_cache_scale;
  // A key's own scale multiplies its score, and its value's its weight before that is rounded.
  bool folds_token_scales = false;
  FoldedScales folded;
  float score_scale = 1;  // Their product.
  float value_scale = 1;  // The folded scale of the values.
};

// Where product k of a run stands in interleaved order.
constexpr int64_t InterleavedIndex(int64_t k) {
  return k / 32 * 32 + k / 2 % 2 * 16 + k % 32 / 4 * 2 + k % 2;
}

// How many of a run's `count` products come first.
constexpr int EarlyProducts(int count) { return count / 4 * 2 + std::min(count % 4, 2); }

// A tile of 16 keys is a single instruction.
inline bool InterleavesValues(const Recipe& recipe) {
  return recipe.interleave_values && recipe.tile > 16;
}

// The queries of `tile`, laid out [element][kTileRows]. Rows that see no key are zero.
Array<float> ReadQueries(const AttentionProblem& problem, const Recipe& recipe,
                         const OperandPlan& plan, const RowTile& tile);

// The keys and values of one tile. Rows that hold no key, and those that pad the tile to whole
// instructions, are zero.
class KeyTile {
 public:
  void Read(const AttentionProblem& problem, const Recipe& recipe, const OperandPlan& plan,
            const RowTile& tile, int64_t first, int count);

  const float* Keys() const { return keys_.data(); }  // [key][qk_width]
  const float* Values() const { return shared_ ? keys_.data() : values_.data(); }
  int ValueStride() const { return value_stride_; }
  int Depth() const { return depth_; }  // The rows of Values(), with padding.
  bool HasKey(int index) const { return index < std::ssize(present_) && present_[index] != 0; }
  bool IsFinite() const { return finite_; }

  // If the plan folds them, these multiply an array of [key][kTileRows] by each key's own scale.
  void ScaleScores(std::span<float> scores) const { ScaleByKey(key_scales_, scores); }
  void ScaleWeights(std::span<float> weights) const { ScaleByKey(value_scales_, weights); }

 private:
  static void ScaleByKey(std::span<const float> scales, std::span<float> lanes);

  std::vector<float> key_scales_;
  std::vector<float> value_scales_;
  Array<float> keys_;
  Array<float> values_;
  std::vector<char> present_;
  bool shared_ = false;  // The values are the leading part of the keys.
  int value_stride_ = 0;
  int depth_ = 0;
  bool finite_ = true;
};

}  // namespace lastbit
