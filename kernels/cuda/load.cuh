// The first warpgroup: gathers each tile's keys into shared memory, 16 keys a warp.
#ifndef LASTBIT_KERNELS_CUDA_LOAD_CUH_
#define LASTBIT_KERNELS_CUDA_LOAD_CUH_

#include "cuda/pipeline.cuh"
#include "mla/indexing.h"

namespace lastbit::kernels {

// Lane i brings the place of key i mod 16. Eight lanes copy each key, 128 bytes at a time.
template <class Cache>
__device__ inline void CopyKeys(const Problem& problem, KeyPlace place, uint32_t present,
                                uint8_t* keys, int lane) {
  constexpr int kLanesPerKey = 8;
  const auto source = reinterpret_cast<uintptr_t>(
      place.page >= 0 ? RowAt(problem.cache, place.page, place.offset) : problem.cache.data);
  const int start = lane % kLanesPerKey * kVectorBytes;
#pragma unroll
  for (int first = 0; first < kWarpKeys; first += kWarpSize / kLanesPerKey) {
    const int key = first + lane / kLanesPerKey;
    const auto* from = reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, source, key)) + start;
    uint8_t* to = keys + key * Cache::kStride + start;
    const uint32_t bytes = (present >> key & 1) != 0 ? kVectorBytes : 0;
#pragma unroll
    for (int at = 0; at < Cache::kKeyBytes; at += kLanesPerKey * kVectorBytes) {
      if (at + start < Cache::kKeyBytes) CopyAsync16(to + at, from + at, bytes);
    }
  }
}

// A key's 18 scales may start at any byte, but copies need aligned words. Two lanes share a key.
__device__ inline void CopyScales(const Problem& problem, KeyPlace place, uint8_t* keys, int lane) {
  const bool present = place.page >= 0;
  const uint8_t* source =
      present ? RowAt(problem.mx_scales, place.page, place.offset) : problem.mx_scales.data;
  const int skew = reinterpret_cast<uintptr_t>(source) % 4;
  const int end = present ? skew + kMxScalesPerKey : 0;
  uint8_t* key = keys + lane % kWarpKeys * Mxfp4Cache::kStride;
  if (lane < kWarpKeys) key[Mxfp4Cache::kSkewAt] = skew;
#pragma unroll
  for (int word = 0; word < Mxfp4Cache::kScaleWords; word += 2) {
    const int at = 4 * (word + lane / kWarpKeys);
    const int bytes = min(max(end - at, 0), 4);
    CopyAsync4(key + Mxfp4Cache::kKeyBytes + at, source - skew + (bytes > 0 ? at : 0), bytes);
  }
}

template <class Cache>
__device__ inline void LoadTiles(const Problem& problem, WorkItem item, Pipeline<Cache>& pipeline,
                                 int warp, int lane) {
  const int key = warp * kWarpKeys + lane % kWarpKeys;
  typename Pipeline<Cache>::StoredRing::Position at;
  int32_t upcoming = LoadListEntry(problem, item, item.begin + key);
  while (item.rows > 0) {
    const WorkItem next = NextItem(problem, item);
    int32_t start = item.begin;
    do {
      const KeyPlace place = PlaceKey(problem, upcoming, start + key);
      start += kTile;
      upcoming = start < item.end ? LoadListEntry(problem, item, start + key)
                                  : LoadListEntry(problem, next, next.begin + key);
      const uint32_t present = __ballot_sync(kAllLanes, place.page >= 0);

      auto& stage = pipeline.stored.WaitEmpty(at);
      uint8_t* keys = stage.keys + warp * kWarpKeys * Cache::kStride;
      if (lane == 0) stage.present[warp] = present;
      if constexpr (Cache::kBlockScaled) CopyScales(problem, place, keys, lane);
      pipeline.stored.full[at.stage].ArriveAsWarp();
      CopyKeys<Cache>(problem, place, present, keys, lane);
      pipeline.stored.full[at.stage].ArriveAfterCopies();
      at.Advance();
    } while (start < item.end);
    item = next;
  }
  WaitForCopies();
}

}  // namespace lastbit::kernels

#endif  // LASTBIT_KERNELS_CUDA_LOAD_CUH_
