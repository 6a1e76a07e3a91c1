// The shared memory through which a block's three warpgroups pass tiles of 64 keys:
//
//   LoadTiles --stored keys--> ScoreTiles --scores, widened values--> AccumulateTiles
#ifndef LASTBIT_KERNELS_CUDA_PIPELINE_CUH_
#define LASTBIT_KERNELS_CUDA_PIPELINE_CUH_

#include "cuda/formats.cuh"
#include "cuda/ptx.cuh"
#include "mla/problem.h"

namespace lastbit::kernels {

inline constexpr int kTile = 64;
inline constexpr int kRoleWarps = 4;
inline constexpr int kRoleThreads = kRoleWarps * kWarpSize;
inline constexpr int kWarpKeys = kTile / kRoleWarps;
inline constexpr int kQueryStride = PaddedStride(2 * kKeyWidth);
inline constexpr int kWidenedStride = PaddedStride(2 * kValueWidth);

// A position in a ring of buffers.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t lap = 0;  // Modulo 2.

  __device__ void Advance() {
    if (++stage < kStages) return;
    stage = 0;
    lap ^= 1;
  }
};

template <class Stage, int kStages>
struct Ring {
  using Position = Cursor<kStages>;

  __device__ void Init(uint32_t writers) {
    for (Barrier& barrier : full) barrier.Init(writers);
    for (Barrier& barrier : empty) barrier.Init(kRoleWarps);
  }
  // A new barrier counts as having just finished an odd phase, so the first lap does not wait.
  __device__ Stage& WaitEmpty(Position at) {
    empty[at.stage].Wait(at.lap ^ 1);
    return stages[at.stage];
  }
  __device__ const Stage& WaitFull(Position at) {
    full[at.stage].Wait(at.lap);
    return stages[at.stage];
  }

  Stage stages[kStages];
  Barrier full[kStages];
  Barrier empty[kStages];
};

template <class Cache>
struct Pipeline {
  struct alignas(128) Stored {
    uint8_t keys[kTile * Cache::kStride];  // Zero where there is no key, since 0 * NaN is NaN.
    uint32_t present[kRoleWarps];          // A bit for each key.
  };
  struct alignas(128) Scored {
    float4 scores[kTile / 8][kWarpSize];  // Accumulators of 8 keys, as each lane holds them.
    // Widened values. At the start of an item, the queries pass through here too.
    uint8_t operands[Cache::kWidened ? kTile * kWidenedStride : kGroupRows * kQueryStride];
  };
  using StoredRing = Ring<Stored, Cache::kStages>;
  using ScoredRing = Ring<Scored, 2>;

  __device__ void Init() {
    stored.Init(kRoleThreads + kRoleWarps);  // Every thread's copies, and every warp's stores.
    scored.Init(kRoleWarps);
  }

  StoredRing stored;
  ScoredRing scored;
};

}  // namespace lastbit::kernels

#endif  // LASTBIT_KERNELS_CUDA_PIPELINE_CUH_
