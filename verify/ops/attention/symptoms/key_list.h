// One request's keys and values for one KV head, ready to be weighed in many ways.
#pragma once

#include <span>
#include <vector>

#include "emulator/attention/problem.h"

namespace lastbit::symptoms {

using Numbers = std::vector<double>;

// Adds each channel to the column that has its number modulo the count of `columns`.
void Fold(std::span<const float> channels, std::span<float> columns);

// It goes on to the end of the request's last page, which a faulty kernel may read.
class KeyList {
 public:
  // Values are folded to `columns`, which makes a long row quick to study and keeps its errors.
  KeyList(const AttentionProblem& problem, Dequantization form, const Request& request, int kv_head,
          int columns);

  int64_t Size() const { return std::ssize(rows_); }
  int Columns() const { return columns_; }

  bool IsHole(int64_t position) const { return rows_[position] == kNoKey; }
  // Its key or its value is not finite.
  bool IsSpoilt(int64_t position) const { return spoilt_[position]; }
  // Zeros for a hole, or for a spoilt key.
  const float* Value(int64_t position) const { return &values_[position * columns_]; }
  // Of the cache's rows. 1 if there is none, or if a row has several.
  double KeyScale(int64_t position, int kv_head) const;
  double ValueScale(int64_t position, int kv_head) const;

  // Whether Dots is quick.
  bool HoldsKeys() const { return !keys_.empty(); }
  // With every key, over as many leading elements as `query` has. NaN for a hole or a spoilt key.
  Numbers Dots(std::span<const float> query) const;

 private:
  double ScaleOf(const RowSource& source, int64_t position, int kv_head) const;

  const AttentionProblem& problem_;
  Dequantization form_;
  int columns_;
  std::vector<int64_t> rows_;
  std::vector<bool> spoilt_;
  std::vector<float> values_;
  std::vector<float> keys_;
};

}  // namespace lastbit::symptoms
