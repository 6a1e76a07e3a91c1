// The tests of gain and scale: the fits of pools, and the budgets of the rows that need one.
#pragma once

#include "verify/ops/attention/cuda/device/series.cuh"

namespace lastbit::cuda {

// A block for each request, and then one for each head.
LASTBIT_KERNEL(SumPools, kWideThreads, 1) {
  const Call& call = wave.call;
  const bool is_head = BlockIndex() >= call.request_count;
  const int64_t first =
      is_head ? BlockIndex() - call.request_count : call.requests[BlockIndex()].first_row;
  const int64_t rows = is_head ? call.tokens : call.requests[BlockIndex()].rows;
  const int64_t stride = is_head ? call.heads : 1;
  TrendFits sums;
  for (int64_t i = ThreadIndex(); i < rows; i += kWideThreads) {
    const auto own = Load<Pack<TrendFits, 1>>(wave.row_fits + first + i * stride);
    AddFits(own.at[0], sums);
  }
  BlockSum<kWideThreads>(sums);
  if (ThreadIndex() == 0) wave.pool_fits[BlockIndex()] = sums;
}

// A block for each slot.
LASTBIT_KERNEL(NormalizeProbes, kWideThreads, 2) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.IsWanted()) return;
  const double unit = ValueUnit(slot.State().sums.largest_value);
  for (int trend = 0; trend < kTrends; ++trend) {
    double* probe = wave.probes[trend] + slot.FirstElement();
    double squares = 0;
    for (int channel = ThreadIndex(); channel < wave.call.width; channel += kWideThreads) {
      probe[channel] = ChunkPlaces(wave, slot, channel).Sum(wave.chunk_sizes[trend]);
      squares += probe[channel] * probe[channel];
    }
    BlockSum<kWideThreads>(squares);
    const double inverse = 1 / std::sqrt(squares);
    for (int channel = ThreadIndex(); channel < wave.call.width; channel += kWideThreads) {
      probe[channel] = std::isnormal(squares) ? probe[channel] * inverse : 0;
      wave.directions[trend][slot.FirstElement() + channel] =
          static_cast<float>(probe[channel] / unit);
    }
  }
}

struct ReplayedBlock {
  BlockTerms<1> terms;
  float weights[kBlockKeys];
  float tops[kBlockKeys];
  float rests[kBlockKeys];
  float significands[kDivisors][kBlockKeys];
  float counted[kDivisors][kBlockKeys];
};

// What the warps of a block share while they replay one row.
struct TrendRoom {
  KeyReplays<1> replays;
  std::array<KeyTrendSums, 2> sums;  // Of each of the first two warps.
  std::array<Centres, kTrends> centres;
  RowTrendBudgets budgets;
  std::array<ReplayedBlock, 2> blocks;  // Those warps fill one while the others replay the other.
};

inline void StartReplays(const Wave& wave, const RowSlot& slot, TrendRoom& room) {
  for (size_t i = ThreadIndex(); i < sizeof room / sizeof(uint32_t); i += kTrendThreads) {
    reinterpret_cast<uint32_t*>(&room)[i] = 0;
  }
  SyncBlock();
  const RowState& state = slot.State();
  if (WarpInBlock() < kTrends) {
    const float* components = wave.directions[WarpInBlock()] + slot.FirstElement();
    const Centres centres = CentresOf(WaveRow(wave, slot), [&](int i) { return components[i]; });
    if (Lane() == 0) room.centres[WarpInBlock()] = centres;
  } else if (WarpInBlock() == kTrends) {
    if (Lane() == 0) {
      room.replays.rounding.SetFormat(wave.precision.weights);
      room.replays.rounding.SetRow(0, state.sums.key_lse, state.largest_weight);
      room.replays.underflow.SetFormat(wave.precision);
    }
    SyncWarp();
    static_assert(UnderflowReplay<1>::kLevels == kWarp);
    room.replays.underflow.SetLevel(Lane(), 0, state.rules.SubnormalBelow(0), state.largest_weight);
  }
  SyncBlock();
}

inline void AddKey(const Wave& wave, const RowSlot& slot, int position, TrendRoom& room,
                   KeyTrendSums& sums) {
  const int64_t first = slot.FirstPair();
  const int64_t pair = first + position;
  const int key = position % kBlockKeys;
  ReplayedBlock& block = room.blocks[position / kBlockKeys % 2];
  const WaveRow row(wave, slot);
  const ProjectedKey projected = {
      wave.key_errors[pair],
      {ProjectedAt(wave, 0, pair, room.centres[0]), ProjectedAt(wave, 1, pair, room.centres[1])},
      {wave.projected[2][pair], wave.projected[5][pair]}};
  sums.AddShifts(row, projected, wave.chops != nullptr ? wave.chops[pair] : KeyChops<1>(), 0,
                 wave.call.ruled ? wave.cap_slopes[pair] : 1);
  sums.AddRoundings(row, projected, key, block.terms);

  const float weight = block.weights[key] = block.tops[key] = projected.error.weight;
  block.rests[key] = 0;
  // A key of no weight counts for nothing, so no run of zeros is searched twice.
  float before = weight > 0 ? 0 : 1;
  for (int64_t i = pair - 1; before == 0; --i) before = i < first ? 1 : wave.key_errors[i].weight;
  for (int divisor = 0; divisor < kDivisors; ++divisor) {
    room.replays.rounding.Divide(divisor, 0, weight, before, block.significands[divisor][key],
                                 block.counted[divisor][key]);
  }
}

// After the first two, two warps take the phases of rounding, two the trials of underflow, one
// what partials swallow, and the last the walks.
inline void ReplayBlock(const Wave& wave, int first, TrendRoom& room, Swallowed<1>& swallowed,
                        PartialSums<1>& walk) {
  static_assert(kDivisors * kPhases == 2 * kWarp);
  KeyReplays<1>& replays = room.replays;
  ReplayedBlock& block = room.blocks[first / kBlockKeys % 2];
  if (WarpInBlock() < 4) {
    const int divisor = (ThreadIndex() - 2 * kWarp) / kPhases;
    replays.rounding.AddPhase(divisor, ThreadIndex() % kPhases, kBlockKeys,
                              block.significands[divisor], block.counted[divisor],
                              block.terms.amplitudes);
  } else if (WarpInBlock() < 6) {
    const int trial = ThreadIndex() - 4 * kWarp;
    if (trial < replays.underflow.Trials())
      replays.underflow.AddTrial(trial, kBlockKeys, block.weights, block.terms.projected);
  } else if (WarpInBlock() == 7) {
    if (Lane() < kReplays)
      AddWalk(first, kBlockKeys, block.weights, block.terms.projected[Lane()].begin(), walk);
  } else {
    const auto u = static_cast<float>(wave.precision.out_format.UnitRoundoff());
    AddSwallowed<1, Warp>(block.tops, block.rests, block.terms.sizes, u, swallowed);
  }
}

inline void ReplayRow(const Wave& wave, const RowSlot& slot, TrendRoom& room) {
  const int length = slot.Tile().padded;
  if (Uniform(WarpInBlock()) < 2) {
    KeyTrendSums sums;
    for (int first = 0; first < length; first += kBlockKeys) {
      AddKey(wave, slot, first + ThreadIndex(), room, sums);
      SyncTeams();
    }
    Warp::Sum(sums);
    if (Lane() == 0) room.sums[WarpInBlock()] = sums;
  } else {
    Swallowed<1> swallowed = {};
    PartialSums<1> walk;
    for (int first = 0; first < length; first += kBlockKeys) {
      SyncTeams();
      ReplayBlock(wave, first, room, swallowed, walk);
    }
    if (WarpInBlock() == 6) {
      LASTBIT_UNROLL
      for (int i = 0; i < kSplitLengths * kReplays; ++i) {
        const float sum = WarpSum(swallowed[i / kReplays][i % kReplays][0]);
        if (Lane() == 0) room.replays.swallowed[i / kReplays][i % kReplays][0] = sum;
      }
    }
    if (WarpInBlock() == 7 && Lane() < kReplays) room.replays.walks[Lane()] = walk;
  }
  SyncBlock();
  if (ThreadIndex() == 0) AddDoubles(room.sums[0], room.sums[1]);
  SyncBlock();
}

// A block for each slot.
LASTBIT_KERNEL(BudgetTrends, kTrendThreads, 1) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.IsWanted()) return;
  auto& room = Shared<TrendRoom>();
  StartReplays(wave, slot, room);
  ReplayRow(wave, slot, room);
  const int trend = WarpInBlock();
  if (trend >= kTrends) return;

  const WaveRow row(wave, slot);
  const float* components = wave.directions[trend] + slot.FirstElement();
  const double* probe = wave.probes[trend] + slot.FirstElement();
  TrendBudget& budget = room.budgets[trend];
  const double coherent = Coherent(
      row, [&](int i) { return components[i]; }, room.sums[0].shifted[trend]);
  if (Lane() == 0) SetKeyTrend(row, room.sums[0], room.replays, 0, trend, coherent, budget);
  SyncWarp();
  FinishTrend(
      row, trend, [&](int i) { return probe[i]; }, budget);
  SyncWarp();
  const WaveTile& tile = slot.Tile();
  const int index =
      tile.first_wanted + std::popcount(tile.wanted & ((1U << slot.LaneInTile()) - 1));
  auto* to = reinterpret_cast<double*>(&wave.trend_budgets[index][trend]);
  for (size_t i = Lane(); i < sizeof budget / sizeof(double); i += kWarp) {
    to[i] = reinterpret_cast<const double*>(&budget)[i];
  }
}

}  // namespace lastbit::cuda
