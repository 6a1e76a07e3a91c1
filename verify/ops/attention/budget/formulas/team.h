// A formula over a whole row is written for a team, whose members share out the row's channels and
// then add up what each has found. On the CPU a team is one thread, and on the GPU a warp.
#pragma once

#include <array>

#include "numerics/tile_rows.h"

namespace lastbit {

// Keys are taken this many at a time.
inline constexpr int kBlockKeys = 64;

// Formulas over keys take `kLanes` rows at once: kTileRows on the CPU, and one on the GPU.
template <typename T>
using PerLane = std::array<T, kTileRows>;

struct OneThread {
  static constexpr int kSize = 1;
  static int Rank() { return 0; }
  // Gives every member the team's totals. Each argument holds nothing but doubles.
  template <typename... Sums>
  static void Sum(Sums&...) {}
  // The same by `Merge`.
  template <typename Found>
  static void Merge(Found&) {}
  // Members then see each other's writes.
  static void Sync() {}
};

}  // namespace lastbit
