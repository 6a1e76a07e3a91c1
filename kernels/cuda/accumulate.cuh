// The last step: multiplies a tile's weights by its values, 64 output columns a warp. Widening the
// values again costs less than passing the widened keys on through shared memory.
#pragma once

#include "cuda/pipeline.cuh"
#include "mla/results.h"
#include "mla/softmax.h"

namespace lastbit::kernels {

inline constexpr int kWarpColumns = kValueWidth / kValueWarps;

// Accumulator kPack * v + i has element i of each 16-bit unit in vector v. Lane 4g + t holds units
// 2t and 2t + 1 of row g, then of row g + 8.
using Totals = float[kWarpColumns / 8][4];

__device__ inline void Rescale(Totals& totals, float upper, float lower) {
  if (__all_sync(kAllLanes, upper == 1 && lower == 1)) return;  // Saves time and changes no bit.
#pragma unroll
  for (auto& four : totals) {
#pragma unroll
    for (int i = 0; i < 4; ++i) four[i] *= i < 2 ? upper : lower;
  }
}

template <bool kLargeScales, class Cache>
__device__ inline void MultiplyValues(const Stage<Cache>& stage, int warp, int lane,
                                      Totals& totals) {
  constexpr int kPack = Cache::kPack;
  constexpr int kVectors = kWarpColumns / 8 / kPack;
  // Each load takes one vector of all 16 keys, then the next vector.
  const uint8_t* values =
      stage.keys + KeyOffset<Cache>(lane % 16) + (warp * kVectors + lane / 16) * kVectorBytes;
#pragma unroll
  for (int step = 0; step < kTileSteps; ++step) {
    uint32_t weights[4];
    LoadMatrices(weights, &stage.patches[step][lane / 8 % 2].weights[lane / 16][lane % 8 * 4]);
#pragma unroll
    for (int vector = 0; vector < kVectors; vector += 2) {
      uint32_t words[4];
      LoadMatricesTransposed(words,
                             values + KeyOffset<Cache>(step * kStep) + vector * kVectorBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Registers<kPack> early = Cache::WidenValues(words[2 * i]);
        Registers<kPack> late = Cache::WidenValues(words[2 * i + 1]);
        if constexpr (kBlockScaled<Cache>) {
          const uint2 factors = *reinterpret_cast<const uint2*>(
              &stage.scales.factors[warp * kVectors + vector + i][lane % 4 * 16 + 4 * step]);
          Cache::template Scale<kLargeScales>(early, factors.x);
          Cache::template Scale<kLargeScales>(late, factors.y);
        }
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          Cache::Operand::Mma(totals[(vector + i) * kPack + j], weights, early.at[j], late.at[j]);
        }
      }
    }
  }
}

template <class Cache>
__device__ inline void AccumulateTile(const Stage<Cache>& stage, int warp, int lane,
                                      Totals& totals) {
  Rescale(totals, stage.rescale[lane / 4], stage.rescale[lane / 4 + 8]);
  if constexpr (kBlockScaled<Cache>) {
    if (*reinterpret_cast<const uint32_t*>(stage.scales.large) != 0) {
      return MultiplyValues<true>(stage, warp, lane, totals);
    }
  }
  MultiplyValues<false>(stage, warp, lane, totals);
}

// Stores this lane's share of row g + 8 * `half`.
template <class Output, int kPack>
__device__ inline void StoreRow(const Problem& problem, const WorkItem& item, const Totals& totals,
                                int half, Normaliser normaliser, const Scales& scales, int warp,
                                int lane) {
  constexpr int kWidth = 2 * kPack;
  StoreSplit<Output, kWarpColumns / (4 * kWidth)>(
      problem, item, lane / 4 + 8 * half, normaliser, scales,
      warp * kWarpColumns + lane % 4 * kWidth, 4 * kWidth, [&](int vector) {
        Vector<float, kWidth> values;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          values.at[i] = totals[vector * kPack + i % kPack][2 * half + i / kPack];
        }
        return values;
      });
}

template <class Output, class Cache>
__device__ inline void AccumulateTiles(const Problem& problem, WorkItem item,
                                       Pipeline<Cache>& pipeline, int warp, int lane) {
  const Scales scales = LoadScales(problem);
  Cursor<Cache> at;
  while (item.rows > 0) {
    const WorkItem next = NextItem(problem, item);
    Totals totals = {};
    Normaliser normalisers[2];
    int32_t start = item.begin;
    do {
      Stage<Cache>& stage = pipeline.stages[at.stage];
      stage.weighed.Wait(at.lap);
      AccumulateTile(stage, warp, lane, totals);
      start += kTile;
      if (start >= item.end) {
        normalisers[0] = stage.normalisers[lane / 4];
        normalisers[1] = stage.normalisers[lane / 4 + 8];
      }
      stage.released.ArriveAsWarp();
      at.Advance();
    } while (start < item.end);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      StoreRow<Output, Cache::kPack>(problem, item, totals, half, normalisers[half], scales, warp,
                                     lane);
    }
    item = next;
  }
}

}  // namespace lastbit::kernels
