// What a library looks at when it chooses a kernel for a call.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/attention/problem.h"

namespace lastbit {

// docs/recipes.md defines each. The first three are flags, of 0 or 1.
enum class ShapeKey {
  kTokenScales,
  kWindow,
  kCausal,
  kQueryBits,
  kCacheBits,
  kGroup,
  kWidth,
  kValueWidth,
  kPageSize,
  kQueries,
  kRows,
  kWindowLeft,
  kSplits,
};
constexpr auto NamesOf(ShapeKey) {
  return Names("token_scales", "window", "causal", "query_bits", "cache_bits", "group", "width",
               "value_width", "page_size", "queries", "rows", "window_left", "splits");
}
constexpr bool IsFlag(ShapeKey key) { return key <= ShapeKey::kCausal; }

template <typename T>
struct ByShapeKey {
  std::array<T, NamesOf(ShapeKey{}).size()> values = {};

  T& operator[](ShapeKey key) { return values[static_cast<size_t>(key)]; }
  const T& operator[](ShapeKey key) const { return values[static_cast<size_t>(key)]; }
  bool operator==(const ByShapeKey&) const = default;
};

using CallShape = ByShapeKey<int64_t>;

CallShape CallShapeOf(const AttentionProblem& problem);

int64_t LongestRequest(const AttentionProblem& problem);

}  // namespace lastbit
