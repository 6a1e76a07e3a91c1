// The measured terms and the projections, in fp32. A thread sums one series
// of products: along the elements of one key, or along the keys of one channel. A block's warps are
// the rows of a tile, and their lanes 32 keys or channels, so that each operand is decoded once.
#pragma once

#include "verify/ops/attention/budget/formulas/value_chains.h"
#include "verify/ops/attention/cuda/device/values.cuh"

namespace lastbit::cuda {

inline constexpr int kSlice = 128;  // Terms that are staged at once.

template <int kFactors>
struct alignas(16) Slice {
  float of_rows[kFactors][kTileRows][kSlice];
  float of_lanes[kSlice][kWarp + 1];
};

using Eight = std::array<float, 8>;

// Stages the terms [begin, end) a slice at a time, and calls `add(count, slice)` if the
// warp's row is `active`. `of_row(term)` gives that row's factors. `of_lanes(term, lane)` gives
// what they multiply, for eight lanes if the terms are keys, and else for eight terms. A slice is
// padded with zeros.
template <int kFactors, bool kAlongKeys, typename OfRow, typename OfLane, typename Add>
void ForEachSlice(int begin, int end, bool active, const OfRow& of_row, const OfLane& of_lanes,
                  const Add& add) {
  static_assert(kSlice * kWarp == 8 * kTileThreads);
  auto& slice = Shared<Slice<kFactors>>();
  const int term = kAlongKeys ? ThreadIndex() / 4 : ThreadIndex() / kWarp * 8;
  const int lane = kAlongKeys ? ThreadIndex() % 4 * 8 : Lane();
  for (int first = begin - kSlice; first < end; first += kSlice) {
    // Idle warps read the next slice while the others add this one.
    if (active && first >= begin) add(Smaller(kSlice, end - first), slice);
    const int next = first + kSlice;
    const Eight eight = next + term < end ? of_lanes(next + term, lane) : Eight{};
    std::array<float, kFactors> factors[kSlice / kWarp] = {};
    LASTBIT_UNROLL
    for (int i = 0; i < kSlice / kWarp; ++i) {
      if (active && next < end) factors[i] = of_row(Smaller(next + i * kWarp + Lane(), end - 1));
    }
    SyncBlock();
    LASTBIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (kAlongKeys) {
        slice.of_lanes[term][lane + i] = eight[i];
      } else {
        slice.of_lanes[term + i][lane] = next + term + i < end ? eight[i] : 0;
      }
    }
    LASTBIT_UNROLL
    for (int i = 0; i < kFactors * kSlice / kWarp; ++i) {
      const int own = i / kFactors * kWarp + Lane();
      slice.of_rows[i % kFactors][WarpInBlock()][own] =
          next + own < end ? factors[i / kFactors][i % kFactors] : 0;
    }
    SyncBlock();
  }
}

template <typename Change>
Eight EachOf(const std::array<Scaled, 8>& elements, const Change& change) {
  Eight eight;
  LASTBIT_UNROLL
  for (int i = 0; i < 8; ++i) eight[i] = change(elements[i]);
  return eight;
}

template <bool kAlongKeys, typename OfRow, typename OfLane, typename Change>
PartialSums<1> SumSeries(int begin, int end, bool active, const OfRow& of_row,
                         const OfLane& of_lane, const Change& change) {
  PartialSums<1> sums;
  ForEachSlice<1, kAlongKeys>(
      begin, end, active, of_row, of_lane, [&](int count, const Slice<1>& slice) {
        // A slice has a run for each of the ways, so each run knows its own when it is compiled.
        static_assert(kSlice == kWays * kRunLength);
        LASTBIT_UNROLL
        for (int run = 0; run < kSlice; run += kRunLength) {
          if (run >= count) break;
          sums.AddRun(run / kRunLength, [&](int k, int) {
            return change(
                slice.of_rows[0][WarpInBlock()][run + k] * slice.of_lanes[run + k][Lane()], 0);
          });
        }
      });
  return sums;
}

// For a block that takes 32 positions.
struct KeySeries {
  int first;
  RowSlot slot;

  explicit KeySeries(const Wave& wave)
      : first(BlockIndex() * kWarp),
        slot(wave, wave.tile_of_block[first / kBlockKeys] * kTileRows + WarpInBlock()) {}
  int64_t Pair() const { return slot.FirstPair() + first - slot.Tile().first_position + Lane(); }
};

// For a block that takes 32 channels of a piece of a tile.
struct ChannelSeries {
  const Wave& wave;
  int first;
  RowSlot slot;

  static int Blocks(const Wave& wave) { return (wave.call.width + kWarp - 1) / kWarp; }
  static int Piece(const Wave& wave) { return BlockIndex() / Blocks(wave); }
  ChannelSeries(const Wave& own, int tile)
      : wave(own),
        first(BlockIndex() % Blocks(own) * kWarp),
        slot(own, tile * kTileRows + WarpInBlock()) {}

  bool Writes() const { return slot.IsWanted() && first + Lane() < wave.call.width; }
  int64_t Element() const { return slot.FirstElement() + first + Lane(); }
  double LargestValue() const { return FloatOf(slot.OfTile().largest_value); }
  Eight Values(int position, int lane, double unit) const {
    return EachOf(
        EightAt(wave.call.values, slot.Tile().first_position + position, first + lane, true),
        [&](Scaled value) { return static_cast<float>(value.Exact() * unit); });
  }
};

LASTBIT_KERNEL(MeasureChops, kTileThreads, 1) {
  const KeySeries series(wave);
  const RowSlot& slot = series.slot;
  const Operand& keys = wave.call.keys;
  const int width = wave.precision.qk_width;
  const bool active = slot.Exists();
  const Part& part = keys.parts[0];
  const double key_scale =
      keys.one_scale_a_row ? std::fabs(ScaleOf(part, CursorAt(part, series.first + Lane()), 0)) : 1;
  ChopRows<1> rows;
  rows.as_stored = keys.one_scale_a_row && wave.call.queries.one_scale_a_row;
  if (active) {
    const RowState& state = slot.State();
    const double lift =
        SubnormalLift(wave.precision, state.largest_query, FloatOf(slot.OfTile().largest_key));
    rows.SetScales(0, wave.precision.score_scale, state.query_scale, key_scale,
                   lift / state.query_scale);
    rows.nonzero[0] = static_cast<float>(state.nonzero);
    rows.used_runs[0] = static_cast<float>(state.used_runs);
  }
  const float* query =
      wave.unit_queries + (int64_t{slot.TileIndex()} * kTileRows + slot.LaneInTile()) * width;
  const auto of_row = [&](int i) { return std::array<float, 1>{query[i]}; };
  const auto of_lane = [&](int i, int lane) {
    return EachOf(EightAt(keys, series.first + lane, i, false),
                  [&](Scaled key) { return keys.one_scale_a_row ? key.element : key.Value(); });
  };
  KeyChops<1> chops = ChopsOf(rows, [&](const auto& change) {
    return SumSeries<false>(0, width, active, of_row, of_lane, change);
  });
  if (!active) return;
  if (key_scale == 0 || !slot.State().finite_query) chops = {};
  wave.chop_reaches[series.Pair()] = chops.reach[0];
  if (wave.chops != nullptr) wave.chops[series.Pair()] = chops;
}

// Of the products p v, and of what chopping takes from them.
enum Chain { kProducts, kLosses };

// A few long rows are cut into Wave::stretches each, so that they keep more processors busy.
inline PartialSums<1>& StretchOf(const Wave& wave, Chain chain, int64_t element, int stretch) {
  return wave.stretch_sums[(element * 2 + chain) * wave.stretches + stretch];
}

inline PartialSums<1> WholeChain(const Wave& wave, Chain chain, int64_t element) {
  PartialSums<1> sums = StretchOf(wave, chain, element, 0);
#pragma GCC unroll 4
  for (int i = 1; i < wave.stretches; ++i) sums.Append(StretchOf(wave, chain, element, i));
  return sums;
}

template <Chain kChain>
void MeasureStretch(const Wave& wave) {
  const int stretch = ChannelSeries::Piece(wave) % wave.stretches;
  const ChannelSeries series(wave, ChannelSeries::Piece(wave) / wave.stretches);
  const RowSlot& slot = series.slot;
  const double unit = ChainUnit(series.LargestValue());
  float limit = 0;
  if (kChain == kLosses && series.Writes()) {
    const auto lift = static_cast<float>(unit * ValueLift(wave.precision, slot.State().sums));
    limit = ChopLimit(static_cast<float>(wave.precision.value_chop / 2),
                      WholeChain(wave, kProducts, series.Element()).Largest(0), lift);
  }
  const KeyError* keys = wave.key_errors + slot.FirstPair();
  const int length = PaddedTo(slot.Tile().length, kSlice * wave.stretches) / wave.stretches;
  const PartialSums<1> sums = SumSeries<true>(
      stretch * length, Smaller((stretch + 1) * length, slot.Tile().length), slot.IsWanted(),
      [&](int position) {
        const float weight = keys[position].weight;
        return std::array<float, 1>{weight >= static_cast<float>(kNegligibleWeight) ? weight : 0};
      },
      [&](int position, int lane) { return series.Values(position, lane, unit); },
      [&](float x, int) { return kChain == kLosses ? MeanChop(x, limit) : x; });
  if (series.Writes()) StretchOf(wave, kChain, series.Element(), stretch) = sums;
}

LASTBIT_KERNEL(MeasureProducts, kTileThreads, 1) { MeasureStretch<kProducts>(wave); }
LASTBIT_KERNEL(MeasureLosses, kTileThreads, 1) { MeasureStretch<kLosses>(wave); }

LASTBIT_KERNEL(SetChains, kTileThreads, 1) {
  const ChannelSeries series(wave, ChannelSeries::Piece(wave));
  if (!series.Writes()) return;
  const int64_t element = series.Element();
  SetChain(WholeChain(wave, kProducts, element), WholeChain(wave, kLosses, element), 0,
           1 / ChainUnit(series.LargestValue()), wave.chains[element]);
}

// Leaves each chunk's share of the probes in the first of Wave::chunk_sizes, which are free by
// then.
LASTBIT_KERNEL(SumProbes, kTileThreads, 1) {
  const int index = ChannelSeries::Piece(wave);
  const Chunk chunk = wave.chunks[index];
  const ChannelSeries series(wave, chunk.tile);
  const RowSlot& slot = series.slot;
  const double unit = 1 / ValueUnit(series.LargestValue());
  const int64_t pair = slot.FirstPair();
  const WaveRow row(wave, slot);
  float sums[kTrends] = {};
  ForEachSlice<kTrends, true>(
      chunk.begin, chunk.end, slot.IsWanted(),
      [&](int position) {
        return ProbeFactors(row, row.Width(), wave.key_errors[pair + position].weight,
                            TiltAt(wave, pair + position));
      },
      [&](int position, int lane) { return series.Values(position, lane, unit); },
      [&](int /*count*/, const Slice<kTrends>& slice) {
        LASTBIT_UNROLL
        for (int key = 0; key < kSlice; ++key) {
          LASTBIT_UNROLL
          for (int i = 0; i < kTrends; ++i) {
            sums[i] = std::fma(slice.of_rows[i][WarpInBlock()][key], slice.of_lanes[key][Lane()],
                               sums[i]);
          }
        }
      });
  if (!series.Writes()) return;
  const ChunkPlaces places(wave, slot, series.first + Lane());
  for (int i = 0; i < kTrends; ++i)
    wave.chunk_sizes[i][places[index - slot.Tile().first_chunk]] = sums[i];
}

// Each key's g along `kDirections` of the row's directions; along the probes also its squares.
template <int kDirections>
void Project(const Wave& wave) {
  const KeySeries series(wave);
  const RowSlot& slot = series.slot;
  const bool active = slot.IsWanted();
  const int width = wave.call.width;
  const auto unit = static_cast<float>(ValueUnit(FloatOf(slot.OfTile().largest_value)));
  const float inverse = 1 / unit;
  const auto of_row = [&](int channel) {
    std::array<float, kDirections> components;
    for (int i = 0; i < kDirections; ++i)
      components[i] = wave.directions[i][slot.FirstElement() + channel];
    return components;
  };
  const auto of_lane = [&](int channel, int lane) {
    return EachOf(EightAt(wave.call.values, series.first + lane, channel, true),
                  [](Scaled value) { return value.Value(); });
  };
  float squares[kDirections] = {};
  for (int half = 0; half < 2; ++half) {
    float sums[kDirections] = {};
    ForEachSlice<kDirections, false>(
        half * (width / 2), half == 0 ? width / 2 : width, active, of_row, of_lane,
        [&](int count, const Slice<kDirections>& slice) {
          for (int channel = 0; channel < count; ++channel) {
            const float value = slice.of_lanes[channel][Lane()];
            LASTBIT_UNROLL
            for (int i = 0; i < kDirections; ++i) {
              const float component = slice.of_rows[i][WarpInBlock()][channel];
              sums[i] = std::fma(component, value, sums[i]);
              if (kDirections == 1) continue;
              squares[i] = std::fma(component * unit * (component * unit),
                                    value * inverse * (value * inverse), squares[i]);
            }
          }
        });
    for (int i = 0; i < kDirections && active; ++i)
      wave.projected[3 * i + half][series.Pair()] = sums[i];
  }
  for (int i = 0; i < kDirections && kDirections > 1 && active; ++i)
    wave.projected[3 * i + 2][series.Pair()] = squares[i];
}

LASTBIT_KERNEL(ProjectOnError, kTileThreads, 1) { Project<1>(wave); }
LASTBIT_KERNEL(ProjectOnProbes, kTileThreads, 1) { Project<kTrends>(wave); }

inline Projected ProjectedAt(const Wave& wave, int direction, int64_t pair,
                             const Centres& centres) {
  return {wave.projected[3 * direction][pair], wave.projected[3 * direction + 1][pair],
          static_cast<float>(centres.halves[0]), static_cast<float>(centres.halves[1])};
}

}  // namespace lastbit::cuda
