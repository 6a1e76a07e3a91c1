// The first step: gathers a tile's keys into shared memory. Each lane looks after one key.
#pragma once

#include "cuda/pipeline.cuh"
#include "mla/indexing.h"

namespace lastbit::kernels {

// Zeroes key i of `keys` for each bit i of `absent`.
template <class Cache>
__device__ inline void ZeroKeys(uint8_t* keys, uint32_t absent, int lane) {
  if (absent == 0) return;
  for (; absent != 0; absent &= absent - 1) {
    auto* key = reinterpret_cast<uint4*>(keys + KeyOffset<Cache>(__ffs(absent) - 1));
    for (int i = lane; i < kKeyBytes<Cache> / kVectorBytes; i += kWarpSize) key[i] = uint4{};
  }
  FenceBulkCopies();
}

// The bytes that this lane copies from `source`, which is null without a key. Where a run's keys
// are adjacent in the cache too, its first lane copies them all.
template <class Cache>
__device__ inline uint32_t BytesToCopy(const uint8_t* source, int lane) {
  if constexpr (Cache::kPack > 1) {
    const auto address = reinterpret_cast<uintptr_t>(source);
    const bool follows = address == __shfl_up_sync(kAllLanes, address, 1) + kKeyBytes<Cache>;
    constexpr uint32_t kFollowers = (1 << Cache::kPack) - 2;
    const uint32_t run = __ballot_sync(kAllLanes, follows) >> (lane & -Cache::kPack);
    if ((run & kFollowers) == kFollowers) return lane % Cache::kPack == 0 ? kRunBytes : 0;
  }
  return source != nullptr ? kKeyBytes<Cache> : 0;
}

// A key's 18 scales may start at any byte, but copies need aligned words.
__device__ inline void CopyScales(const Problem& problem, KeyPlace place, BlockScales::Stored& to) {
  if (place.page < 0) {
    to = {};
    return;
  }
  const uint8_t* source = RowAt(problem.mx_scales, place.page, place.offset);
  const uint32_t skew = reinterpret_cast<uintptr_t>(source) % 4;
  to.skew = skew;
#pragma unroll
  for (int word = 0; word < BlockScales::kWords; ++word) {
    const int bytes = min(int(skew) + kMxScalesPerKey - 4 * word, 4);
    if (bytes > 0) CopyAsync4(&to.words[word], source - skew + 4 * word, bytes);
  }
}

template <class Cache>
__device__ inline void LoadTiles(const Problem& problem, WorkItem item, Pipeline<Cache>& pipeline,
                                 int warp, int lane) {
  constexpr int kKeys = kTile / Cache::kLoadWarps;
  static_assert(kKeys == kWarpSize || (kKeys == kStep && !kBlockScaled<Cache>));
  const int first = warp * kKeys;
  const int key = first + lane;
  const auto look_up = [&](const WorkItem& in, int32_t start) {
    return lane < kKeys ? LoadListEntry(problem, in, start + key) : -1;
  };
  Cursor<Cache> at;
  int32_t upcoming = look_up(item, item.begin);
  while (item.rows > 0) {
    const WorkItem next = NextItem(problem, item);
    int32_t start = item.begin;
    do {
      const KeyPlace place = PlaceKey(problem, upcoming, start + key);
      start += kTile;
      upcoming = start < item.end ? look_up(item, start) : look_up(next, next.begin);
      const uint8_t* source =
          place.page >= 0 ? RowAt(problem.cache, place.page, place.offset) : nullptr;
      const uint32_t present = __ballot_sync(kAllLanes, place.page >= 0);
      const uint32_t bytes = BytesToCopy<Cache>(source, lane);

      Stage<Cache>& stage = pipeline.stages[at.stage];
      // A new barrier counts as having just finished an odd phase, so the first lap does not wait.
      stage.released.Wait(at.lap ^ 1);
      if (lane < kKeys / kStep) stage.present[first / kStep + lane] = present >> kStep * lane;
      ZeroKeys<Cache>(stage.keys + KeyOffset<Cache>(first),
                      ~present & kAllLanes >> (kWarpSize - kKeys), lane);
      if constexpr (kBlockScaled<Cache>) {
        CopyScales(problem, place, stage.scales.stored[key]);
        stage.loaded.ArriveAfterCopies();
      }
      stage.loaded.ArriveAsWarpExpecting(__popc(present) * kKeyBytes<Cache>);
      if (bytes > 0) stage.loaded.CopyBulk(stage.keys + KeyOffset<Cache>(key), source, bytes);
      at.Advance();
    } while (start < item.end);
    item = next;
  }
  WaitForCopies();
}

}  // namespace lastbit::kernels
