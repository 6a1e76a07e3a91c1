// Sums over a warp or a block. Each is taken in a fixed order, so results never vary.
#pragma once

#include <bit>

#include "verify/ops/attention/cuda/device/wave.h"

namespace lastbit::cuda {

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

inline int Lane() { return ThreadIndex() % kWarp; }
inline int WarpInBlock() { return ThreadIndex() / kWarp; }
// Lets the compiler know that all lanes have the same.
inline int Uniform(int value) { return Shuffle(value, 0); }
// For blocks of kThreads.
inline int WarpInGrid() { return BlockIndex() * (kThreads / kWarp) + WarpInBlock(); }

template <typename T>
void AddDoubles(T& sums, const T& terms) {
  static_assert(sizeof(T) % sizeof(double) == 0);
  LASTBIT_UNROLL
  for (size_t i = 0; i * sizeof(double) < sizeof(T); ++i) {
    reinterpret_cast<double*>(&sums)[i] += reinterpret_cast<const double*>(&terms)[i];
  }
}

// `join(mine, theirs)` must be commutative, so that every lane ends with the same.
template <typename T, typename Join>
void JoinLanes(T& value, const Join& join) {
  LASTBIT_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    join(value, Shuffle(value, Lane() ^ distance));
  }
}

inline float WarpSum(float value) {
  JoinLanes(value, [](float& mine, float theirs) { mine += theirs; });
  return value;
}

// As OneThread.
struct Warp {
  static constexpr int kSize = kWarp;
  static int Rank() { return Lane(); }
  template <typename... Sums>
  static void Sum(Sums&... sums) {
    (JoinLanes(sums, [](Sums& mine, const Sums& theirs) { AddDoubles(mine, theirs); }), ...);
  }
  template <typename Found>
  static void Merge(Found& found) {
    JoinLanes(found, [](Found& mine, const Found& theirs) { mine.Merge(theirs); });
  }
  static void Sync() { SyncWarp(); }
};

// Every thread of a block of `kSize` gets the result. It is also a barrier.
template <int kSize, typename T, typename Join>
void JoinBlock(T& value, const Join& join) {
  auto& warps = Shared<Pack<T, kSize / kWarp>>();
  JoinLanes(value, join);
  if (Lane() == 0) warps.at[WarpInBlock()] = value;
  SyncBlock();
  value = warps.at[0];
  for (int warp = 1; warp < kSize / kWarp; ++warp) join(value, warps.at[warp]);
  SyncBlock();
}

template <int kSize, typename T>
void BlockSum(T& sums) {
  JoinBlock<kSize>(sums, [](T& mine, const T& theirs) { AddDoubles(mine, theirs); });
}

// Sums by tie class, in shared memory, which one warp adds to in a fixed order.
class alignas(16) ClassSums {
 public:
  void Clear(int classes) {
    for (int i = 4 * Lane(); i < classes; i += 4 * kWarp) Store(sums_ + i, Pack<float, 4>{});
    sums_[kMostTieClasses + Lane()] = 0;
    SyncWarp();
  }

  // Each lane adds a size. One lane takes its class's sum out of the table; lanes that find it
  // taken add their sizes to that lane's.
  void Add(int tie_class, float size) {
    const int place = size > 0 ? tie_class : kMostTieClasses + Lane();
    const float before = AtomicExchange(&sums_[place], -1);
    float added = size;
    for (uint32_t crowded = Ballot(before < 0); crowded != 0;) {
      const bool member = place == Shuffle(place, 31 - std::countl_zero(crowded));
      const uint32_t members = Ballot(member);
      const uint32_t others = members & ~(1U << Lane());
      const float together = std::popcount(members) == 2
                                 ? size + Shuffle(size, 31 - std::countl_zero(others))
                                 : WarpSum(member ? size : 0);
      added = member ? together : added;
      crowded &= ~members;
    }
    if (!(before < 0)) sums_[place] = before + added;
    SyncWarp();
  }

  static float Largest(const ClassSums* tables, const int (&classes)[kClassings]) {
    float largest = 0;
    LASTBIT_UNROLL
    for (int i = 0; i < kClassings; ++i) largest = Larger(tables[i].sums_[classes[i]], largest);
    return largest;
  }

  // The lane's share of the sum of their squares.
  float Squares(int classes) const {
    float squares = 0;
    ForEach(classes, [&](float sum) { squares = std::fma(sum, sum, squares); });
    return squares;
  }

  static bool AreClose(float /*least*/, uint32_t /*light*/) { return true; }

  // Gives each lane its own share of the sums.
  template <typename Use>
  void ForEach(int classes, const Use& use) const {
    for (int i = 4 * Lane(); i < classes; i += 4 * kWarp) {
      const auto four = *reinterpret_cast<const Pack<float, 4>*>(sums_ + i);
      for (const float sum : four.at) use(sum);
    }
  }

 private:
  float sums_[kMostTieClasses + kWarp];  // A lane with nothing to add has a place of its own.
};

}  // namespace lastbit::cuda
