// One valid call of every op and layout, with rows so narrow that a file takes a few kilobytes.
#pragma once

#include <vector>

#include "emulator/case/case.h"

namespace lastbit::test {

// Two requests of two tokens each.
struct SmallShape {
  int64_t keys = 7;  // Of the first request; the second has 3.
  int64_t heads = 3;
};

inline constexpr int64_t kSmallRequests = 2;
inline constexpr int64_t kSmallTokens = 4;

// A profile that can replay them all.
inline constexpr std::string_view kSmallProfile = "version = 1\n[recipe]\ntile = 16\n[indexer]\n";

// Inputs only. Page 0 of a cache is unused, and pads the block table.
std::vector<Case> SmallCases(const SmallShape& shape = {});

}  // namespace lastbit::test
