// The second warpgroup: each warp widens 16 keys of the tile and multiplies the queries by them,
// in one fp32 accumulator from dimension 0 to 575. The queries stay in registers.
#ifndef LASTBIT_KERNELS_CUDA_SCORE_CUH_
#define LASTBIT_KERNELS_CUDA_SCORE_CUH_

#include "cuda/pipeline.cuh"
#include "mla/indexing.h"

namespace lastbit::kernels {

inline constexpr int kKeySteps = kKeyWidth / kStep;

// One step of one query, as operands.
struct QueryStep {
  uint4 halves[2];
};

template <class Operand>
__device__ inline QueryStep WidenQueryStep(uint4 bytes) {
  const auto widen = [](uint32_t first, uint32_t second) {
    return uint4{WidenE4m3<Operand>(first), WidenE4m3<Operand>(first >> 16),
                 WidenE4m3<Operand>(second), WidenE4m3<Operand>(second >> 16)};
  };
  return {{widen(bytes.x, bytes.y), widen(bytes.z, bytes.w)}};
}

template <class Cache>
__device__ inline QueryStep InCacheOrder(const QueryStep& step) {
  uint32_t from[kStep / 2];
  uint32_t to[kStep / 2];
  memcpy(from, &step, sizeof step);
#pragma unroll
  for (int pair = 0; pair < kStep / 2; ++pair) {
    const int low = Cache::Dimension(2 * pair);
    const int high = Cache::Dimension(2 * pair + 1);
    to[pair] = __byte_perm(from[low / 2], from[high / 2],
                           0x5410 + low % 2 * 0x0022 + high % 2 * 0x2200);
  }
  QueryStep ordered;
  memcpy(&ordered, to, sizeof ordered);
  return ordered;
}

// Loads the item's queries by way of `buffer`. Rows past the item's last are zero.
template <class Cache, bool kFp8Queries>
__device__ inline void LoadQueries(const Problem& problem, const WorkItem& item, uint8_t* buffer,
                                   int warp, int lane, uint32_t (&queries)[kKeySteps][4]) {
  constexpr int kThreadsPerRow = kRoleThreads / kGroupRows;
  constexpr int kRounds = (kKeySteps + kThreadsPerRow - 1) / kThreadsPerRow;
  const int row = (warp * kWarpSize + lane) / kThreadsPerRow;
  const RowId id = IdentifyRow(problem, item.first_row + row);
  const auto* source = reinterpret_cast<const uint4*>(RowAt(problem.q, id.token, id.head));
  QueryStep steps[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int step = round * kThreadsPerRow + lane % kThreadsPerRow;
    if (row >= item.rows || step >= kKeySteps) continue;
    steps[round].halves[0] = __ldg(source + (kFp8Queries ? step : 2 * step));
    if constexpr (!kFp8Queries) steps[round].halves[1] = __ldg(source + 2 * step + 1);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int step = round * kThreadsPerRow + lane % kThreadsPerRow;
    if (step >= kKeySteps) continue;
    if constexpr (kFp8Queries) {
      steps[round] = WidenQueryStep<typename Cache::Operand>(steps[round].halves[0]);
    }
    reinterpret_cast<QueryStep*>(buffer + row * kQueryStride)[step] =
        InCacheOrder<Cache>(steps[round]);
  }
  SyncThreadsOf<1, kRoleThreads>();
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    LoadMatrices(queries[step],
                 buffer + lane % 16 * kQueryStride + (2 * step + lane / 16) * kVectorBytes);
  }
  SyncThreadsOf<1, kRoleThreads>();
}

// Multiplies the queries by 16 stored keys, and leaves their widened values in `values`.
template <class Cache>
__device__ inline void MultiplyKeys(const uint32_t (&queries)[kKeySteps][4], const uint8_t* keys,
                                    uint8_t* values, int lane, float (&scores)[2][4]) {
  constexpr int kBlocks = kKeySteps / 2;
  // The compiler cannot move a load above a store to `values`, so loads are issued early here.
  constexpr int kAhead = 2;
  const Cache cache(keys, lane);
  typename Cache::Raw raw[kBlocks];
#pragma unroll
  for (int block = 0; block < kAhead; ++block) raw[block] = cache.Fetch(block);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block + kAhead < kBlocks) raw[block + kAhead] = cache.Fetch(block + kAhead);
    const TwoSteps widened = Cache::Widen(raw[block]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = 2 * block + i;
      const uint32_t(&operand)[4] = widened.step[i];
      Cache::Operand::Mma(scores[0], queries[step], operand[0], operand[1]);
      Cache::Operand::Mma(scores[1], queries[step], operand[2], operand[3]);
      if (Cache::kWidened && step < kValueWidth / kStep) {
        StoreMatrices(values + KeyMatrixOffset(lane, kWidenedStride) + 2 * kStep * step, operand);
      }
    }
  }
}

// The bits of the first `count` keys of a warp.
__device__ inline uint32_t FirstKeys(int count) { return (1u << min(max(count, 0), kWarpKeys)) - 1; }

template <class Cache, bool kFp8Queries>
__device__ inline void ScoreTiles(const Problem& problem, WorkItem item, Pipeline<Cache>& pipeline,
                                  int warp, int lane) {
  typename Pipeline<Cache>::StoredRing::Position from;
  typename Pipeline<Cache>::ScoredRing::Position to;
  while (item.rows > 0) {
    const WorkItem next = NextItem(problem, item);
    uint32_t queries[kKeySteps][4];
    LoadQueries<Cache, kFp8Queries>(problem, item, pipeline.scored.WaitEmpty(to).operands, warp,
                                    lane, queries);
    const int32_t visible_end[2] = {VisibleEnd(problem, item, lane / 4),
                                    VisibleEnd(problem, item, lane / 4 + 8)};
    int32_t start = item.begin;
    do {
      auto& scored = pipeline.scored.WaitEmpty(to);
      const auto& stored = pipeline.stored.WaitFull(from);
      const int first = warp * kWarpKeys;
      const uint32_t present = stored.present[warp];
      float scores[2][4] = {};
      MultiplyKeys<Cache>(queries, stored.keys + first * Cache::kStride,
                          scored.operands + (Cache::kWidened ? first * kWidenedStride : 0), lane,
                          scores);
      if constexpr (Cache::kWidened) pipeline.stored.empty[from.stage].ArriveAsWarp();

#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t visible =
            (present & FirstKeys(visible_end[i / 2] - start - first)) >> (lane % 4 * 2);
        if ((visible >> i % 2 & 1) == 0) scores[0][i] = -INFINITY;
        if ((visible >> (8 + i % 2) & 1) == 0) scores[1][i] = -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scored.scores[2 * warp + i][lane] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
      }
      pipeline.scored.full[to.stage].ArriveAsWarp();
      from.Advance();
      to.Advance();
      start += kTile;
    } while (start < item.end);
    item = next;
  }
}

}  // namespace lastbit::kernels

#endif  // LASTBIT_KERNELS_CUDA_SCORE_CUH_
