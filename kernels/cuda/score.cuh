// The second step: multiplies the queries by a tile's keys, each score in one fp32 accumulator from
// dimension 0 to 575. A team of four warps takes a tile, 16 keys a warp, and teams take turns.
#pragma once

#include "cuda/pipeline.cuh"
#include "mla/indexing.h"

namespace lastbit::kernels {

// Eight dimensions of a query, in the operand type.
template <class Operand, bool kFp8Queries>
__device__ inline uint4 LoadQueryVector(const uint8_t* query, int vector) {
  if constexpr (!kFp8Queries) return __ldg(reinterpret_cast<const uint4*>(query) + vector);
  const uint2 bytes = __ldg(reinterpret_cast<const uint2*>(query) + vector);
  const Registers<2> low = E4m3Cache<Operand>::WidenKeys(bytes.x);
  const Registers<2> high = E4m3Cache<Operand>::WidenKeys(bytes.y);
  return {low.at[0], low.at[1], high.at[0], high.at[1]};
}

template <class Cache>
__device__ inline void PlaceQueryVector(uint4 values, int vector, uint8_t* row) {
  const uint32_t words[] = {values.x, values.y, values.z, values.w};
  // How far apart two dimensions are that share a register.
  constexpr int kGap = Cache::Place(1) == 1 ? 1 : 4;
  auto* pairs = reinterpret_cast<uint32_t*>(row) + Cache::Place(8 * vector) / 2;
#pragma unroll
  for (int d = 0; d < 8; ++d) {
    if (Cache::Place(d) % 2 != 0) continue;
    pairs[Cache::Place(d) / 2] =
        kGap == 1 ? words[d / 2]
                  : __byte_perm(words[d / 2], words[(d + kGap) / 2], d % 2 == 0 ? 0x5410 : 0x7632);
  }
}

// All score warps replace the queries together. Rows past the item's last are zero.
template <bool kFp8Queries, class Cache>
__device__ inline void LoadQueries(const Problem& problem, const WorkItem& item,
                                   Pipeline<Cache>& pipeline, int warp, int lane) {
  constexpr int kThreads = Pipeline<Cache>::kScoreWarps * kWarpSize;
  constexpr int kThreadsPerRow = kThreads / kGroupRows;
  constexpr int kVectors = kKeyWidth / 8;
  constexpr int kRounds = (kVectors + kThreadsPerRow - 1) / kThreadsPerRow;
  const int row = warp % 2 * 8 + lane / 4;
  const int first = warp / 2 * 4 + lane % 4;
  const RowId id = IdentifyRow(problem, item.first_row + row);
  uint4 values[kRounds] = {};
#pragma unroll
  for (int i = 0, vector = first; i < kRounds; ++i, vector += kThreadsPerRow) {
    if (row >= item.rows || vector >= kVectors) continue;
    values[i] = LoadQueryVector<typename Cache::Operand, kFp8Queries>(
        RowAt(problem.q, id.token, id.head), vector);
  }
  SyncThreadsOf<1, kThreads>();
#pragma unroll
  for (int i = 0, vector = first; i < kRounds; ++i, vector += kThreadsPerRow) {
    if (vector >= kVectors) continue;
    PlaceQueryVector<Cache>(values[i], vector, pipeline.queries + row * kRunStride);
  }
  SyncThreadsOf<1, kThreads>();
}

// Turns the scales of a warp's keys into factors, two lanes a key. Returns whether any is large.
__device__ inline bool PrepareFactors(BlockScales& scales, int step, int lane) {
  constexpr int kShare = kMxScalesPerKey / 2;
  const int key = step * kStep + lane / 2;
  const int first = lane % 2 * kShare;
  const BlockScales::Stored& stored = scales.stored[key];
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(stored.words) + stored.skew + first;
  uint32_t own[kShare];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kShare; ++i) largest = max(largest, own[i] = bytes[i]);
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    scales.factors[first + i][BlockScales::Column(key)] = Mxfp4Cache::Factor(own[i]);
  }
  const bool large = __any_sync(kAllLanes, largest > Mxfp4Cache::kLargestSmallScale);
  if (lane == 0) scales.large[step] = large;
  __syncwarp();
  return large;
}

template <bool kLargeScales, class Cache>
__device__ inline void MultiplyKeys(const uint8_t* queries, Stage<Cache>& stage, int step,
                                    int lane) {
  constexpr int kPack = Cache::kPack;
  const uint8_t* query = queries + lane % 16 * kRunStride + lane / 16 * kVectorBytes;
  // Each load takes two vectors of keys 0 to 7, then the same two of keys 8 to 15.
  const uint8_t* keys = stage.keys + KeyOffset<Cache>(step * kStep + lane % 8 + lane / 16 * 8) +
                        lane / 8 % 2 * kVectorBytes;
  float scores[2][4] = {};
#pragma unroll
  for (int load = 0; load < kKeyWidth / kStep / kPack; ++load) {
    uint32_t words[4];
    LoadMatrices(words, keys + 2 * load * kVectorBytes);
    uint32_t operands[2][2 * kPack];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Registers<kPack> widened = Cache::WidenKeys(words[i]);
      if constexpr (kBlockScaled<Cache>) {
        const int column = BlockScales::Column(step * kStep + lane / 4) + i / 2 * 2;
        Cache::template Scale<kLargeScales>(
            widened, Bf16::Twice(stage.scales.factors[2 * load + i % 2][column]));
      }
#pragma unroll
      for (int j = 0; j < kPack; ++j) operands[i / 2][i % 2 * kPack + j] = widened.at[j];
    }
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      uint32_t rows[4];
      LoadMatrices(rows, query + 2 * kStep * (load * kPack + j));
      Cache::Operand::Mma(scores[0], rows, operands[0][2 * j], operands[0][2 * j + 1]);
      Cache::Operand::Mma(scores[1], rows, operands[1][2 * j], operands[1][2 * j + 1]);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stage.patches[step][half].scores[lane] = {scores[0][2 * half], scores[0][2 * half + 1],
                                              scores[1][2 * half], scores[1][2 * half + 1]};
  }
}

template <class Cache>
__device__ inline void ScoreTile(const uint8_t* queries, Stage<Cache>& stage, int step, int lane) {
  if constexpr (kBlockScaled<Cache>) {
    if (PrepareFactors(stage.scales, step, lane)) {
      return MultiplyKeys<true>(queries, stage, step, lane);
    }
  }
  MultiplyKeys<false>(queries, stage, step, lane);
}

template <bool kFp8Queries, class Cache>
__device__ inline void ScoreTiles(const Problem& problem, WorkItem item, Pipeline<Cache>& pipeline,
                                  int warp, int lane) {
  Cursor<Cache> at;
  while (item.rows > 0) {
    const WorkItem next = NextItem(problem, item);
    LoadQueries<kFp8Queries>(problem, item, pipeline, warp, lane);
    int32_t start = item.begin;
    do {
      if (Cache::kScoreTeams == 1 || at.stage % Cache::kScoreTeams == warp / kTileSteps) {
        Stage<Cache>& stage = pipeline.stages[at.stage];
        stage.loaded.Wait(at.lap);
        ScoreTile(pipeline.queries, stage, warp % kTileSteps, lane);
        stage.scored.ArriveAsWarp();
      }
      at.Advance();
      start += kTile;
    } while (start < item.end);
    item = next;
  }
}

}  // namespace lastbit::kernels
