// What a case may ask for. The limits lie far above real use, and are checked before anything is
// allocated, so that a small damaged file cannot exhaust memory. docs/case-files.md states them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "support/error.h"

namespace lastbit {

inline constexpr int64_t kMostHeads = 4096;
inline constexpr int64_t kMostTokens = int64_t{1} << 24;
inline constexpr int64_t kMostKeys = int64_t{1} << 24;  // In one request.
inline constexpr int64_t kWidestRow = 2048;

// In an array that is computed, and so has no bytes in the file to vouch for its size.
inline constexpr int64_t kMostValues = int64_t{1} << 32;

// Pairs of a query row and a key, which is what takes time.
inline constexpr int64_t kMostPairs = int64_t{1} << 42;

// Refuses if the product of `factors` exceeds `limit`. `what` is the plural of what it counts.
inline void RequireAtMost(int64_t limit, std::initializer_list<int64_t> factors,
                          std::string_view what) {
  double product = 1;
  for (const int64_t factor : factors) product *= static_cast<double>(factor);
  if (product <= static_cast<double>(limit)) return;
  Refuse("the case asks for {:.0f} {}; the limit is {}", product, what, limit);
}

}  // namespace lastbit
