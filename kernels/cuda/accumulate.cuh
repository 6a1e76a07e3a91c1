// The third warpgroup: softmax and the product with the values, 128 output columns a warp. Every
// warp works out all the weights, which is cheaper than exchanging maxima.
//
// Lane 4g + t holds rows g and g + 8, and of every eight keys or columns, 2t and 2t + 1.
#ifndef LASTBIT_KERNELS_CUDA_ACCUMULATE_CUH_
#define LASTBIT_KERNELS_CUDA_ACCUMULATE_CUH_

#include "cuda/pipeline.cuh"
#include "mla/results.h"
#include "mla/softmax.h"

namespace lastbit::kernels {

inline constexpr int kWarpColumns = kValueWidth / kRoleWarps;
inline constexpr int kColumnSteps = kWarpColumns / kStep;
inline constexpr int kTileSteps = kTile / kStep;

using Totals = float[kColumnSteps][2][4];
using Weights = uint32_t[kTileSteps][4];

// Advances row g + 8 * `half` by a tile. Returns the factor for its totals.
template <class Operand>
__device__ inline float WeighRow(const float4 (&scores)[kTile / 8], int half, const Scales& scales,
                                 RunningSoftmax& softmax, Weights& weights) {
  float2 pairs[kTile / 8];
  float peak = -INFINITY;
#pragma unroll
  for (int i = 0; i < kTile / 8; ++i) {
    pairs[i] = half == 0 ? float2{scores[i].x, scores[i].y} : float2{scores[i].z, scores[i].w};
    peak = fmaxf(peak, fmaxf(pairs[i].x, pairs[i].y));
  }
  peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
  peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
  const float factor = softmax.Raise(peak, scales);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kTile / 8; ++i) {
    const float even = softmax.Weight(pairs[i].x, scales);
    const float odd = softmax.Weight(pairs[i].y, scales);
    sum += even + odd;
    weights[i / 2][i % 2 * 2 + half] = Operand::Pack(even, odd);
  }
  softmax.Add(factor, sum);
  return factor;
}

__device__ inline void Rescale(Totals& totals, float upper, float lower) {
  if (__all_sync(kAllLanes, upper == 1 && lower == 1)) return;  // Saves time and changes no bit.
#pragma unroll
  for (auto& step : totals) {
#pragma unroll
    for (int i = 0; i < 8; ++i) step[i / 4][i % 4] *= i % 4 < 2 ? upper : lower;
  }
}

template <class Operand, int kStride>
__device__ inline void MultiplyValues(const Weights& weights, const uint8_t* values, int lane,
                                      Totals& totals) {
  const uint8_t* row = values + lane % 16 * kStride + lane / 16 * kVectorBytes;
#pragma unroll
  for (int keys = 0; keys < kTileSteps; ++keys) {
#pragma unroll
    for (int step = 0; step < kColumnSteps; ++step) {
      uint32_t operand[4];
      LoadMatricesTransposed(operand, row + keys * kStep * kStride + 2 * kStep * step);
      Operand::Mma(totals[step][0], weights[keys], operand[0], operand[1]);
      Operand::Mma(totals[step][1], weights[keys], operand[2], operand[3]);
    }
  }
}

template <class Cache, class Output>
__device__ inline void StoreRow(const Problem& problem, const WorkItem& item, const Totals& totals,
                                int half, RunningSoftmax softmax, const Scales& scales, int warp,
                                int lane) {
  softmax.sum += __shfl_xor_sync(kAllLanes, softmax.sum, 2);
  softmax.sum += __shfl_xor_sync(kAllLanes, softmax.sum, 1);
  // Widened values are in the cache's order, which gives each lane four adjacent columns.
  constexpr int kWidth = Cache::kWidened ? 4 : 2;
  StoreSplit<Output, kWarpColumns / (4 * kWidth)>(
      problem, item, lane / 4 + 8 * half, Normalise(softmax.peak, softmax.sum), scales,
      warp * kWarpColumns + lane % 4 * kWidth, 4 * kWidth, [&](int piece) {
        Vector<float, kWidth> values;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const int eights = piece * kWidth / 2 + i / 2;
          values.at[Cache::Dimension(i / 2 * 8 + i % 2)] =
              totals[eights / 2][eights % 2][2 * half + i % 2];
        }
        return values;
      });
}

template <class Cache, class Output>
__device__ inline void AccumulateTiles(const Problem& problem, WorkItem item,
                                       Pipeline<Cache>& pipeline, int warp, int lane) {
  using Operand = typename Cache::Operand;
  const Scales scales = LoadScales(problem);
  const int column_bytes = 2 * warp * kWarpColumns;
  typename Pipeline<Cache>::StoredRing::Position stored;
  typename Pipeline<Cache>::ScoredRing::Position from;
  while (item.rows > 0) {
    const WorkItem next = NextItem(problem, item);
    RunningSoftmax softmax[2];
    Totals totals = {};
    int32_t start = item.begin;
    do {
      const auto& scored = pipeline.scored.WaitFull(from);
      float4 scores[kTile / 8];
#pragma unroll
      for (int i = 0; i < kTile / 8; ++i) scores[i] = scored.scores[i][lane];
      Weights weights;
      const float upper = WeighRow<Operand>(scores, 0, scales, softmax[0], weights);
      const float lower = WeighRow<Operand>(scores, 1, scales, softmax[1], weights);
      Rescale(totals, upper, lower);
      if constexpr (Cache::kWidened) {
        MultiplyValues<Operand, kWidenedStride>(weights, scored.operands + column_bytes, lane,
                                                totals);
      } else {
        MultiplyValues<Operand, Cache::kStride>(
            weights, pipeline.stored.WaitFull(stored).keys + column_bytes, lane, totals);
        pipeline.stored.empty[stored.stage].ArriveAsWarp();
        stored.Advance();
      }
      pipeline.scored.empty[from.stage].ArriveAsWarp();
      from.Advance();
      start += kTile;
    } while (start < item.end);
    StoreRow<Cache, Output>(problem, item, totals, 0, softmax[0], scales, warp, lane);
    StoreRow<Cache, Output>(problem, item, totals, 1, softmax[1], scales, warp, lane);
    item = next;
  }
}

}  // namespace lastbit::kernels

#endif  // LASTBIT_KERNELS_CUDA_ACCUMULATE_CUH_
