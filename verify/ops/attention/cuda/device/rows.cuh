// Where one row of a wave has its things.
#pragma once

#include "verify/ops/attention/cuda/device/operands.cuh"

namespace lastbit::cuda {

inline int PaddedTo(int count, int multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// A tile's last chunk takes its padding too.
inline int EndOf(const Chunk& chunk, const WaveTile& tile) {
  return chunk.end == tile.length ? tile.padded : chunk.end;
}

// `slot` is the tile's number in the wave times kTileRows, plus the lane.
class RowSlot {
 public:
  RowSlot(const Wave& wave, int slot) : wave_(wave), slot_(slot) {}

  bool Exists() const { return TileIndex() < wave_.tile_count && LaneInTile() < Tile().size; }
  bool IsWanted() const {
    return TileIndex() < wave_.tile_count && (Tile().wanted >> LaneInTile() & 1) != 0;
  }

  int TileIndex() const { return slot_ / kTileRows; }
  int LaneInTile() const { return slot_ % kTileRows; }
  const WaveTile& Tile() const { return wave_.tiles[TileIndex()]; }
  TileState& OfTile() const { return wave_.tile_states[TileIndex()]; }
  RowState& State() const { return wave_.row_states[slot_]; }

  uint32_t Index() const { return Tile().rows[LaneInTile()]; }  // Among the call's rows.
  uint32_t Token() const { return Index() / wave_.call.heads; }
  uint32_t Head() const { return Index() % wave_.call.heads; }
  int64_t FirstPair() const { return Tile().first_pair + int64_t{LaneInTile()} * Tile().padded; }
  int64_t FirstElement() const { return Tile().first_element + LaneInTile() * wave_.call.width; }

  RowKeys Keys() const {
    const WaveTile& tile = Tile();
    const ListedRequest& request = wave_.call.requests[tile.request];
    return {tile.origin + tile.first[LaneInTile()], tile.origin + tile.visible[LaneInTile()],
            wave_.call.split_starts + request.first_split, request.splits};
  }

  template <typename T>
  T Entry(const Table<T>& table, int position, T otherwise) const {
    const int64_t key = Tile().origin + position;
    if (table.entries == nullptr || key >= table.width) return otherwise;
    return table
        .entries[(int64_t{Token()} * table.heads + Head() % table.heads) * table.width + key];
  }

  bool Sees(int position) const {
    return position >= Tile().first[LaneInTile()] && position < Tile().visible[LaneInTile()] &&
           Entry<uint8_t>(wave_.call.mask, position, 1) != 0;
  }

 private:
  const Wave& wave_;
  int slot_;
};

// The formulas' `Row`.
class WaveRow : public RowAllowances {
 public:
  using Team = Warp;

  WaveRow(const Wave& wave, const RowSlot& slot)
      : RowAllowances(slot.State().sums, slot.State().factors, wave.precision),
        wave_(wave),
        first_(slot.FirstElement()) {}

  int Width() const { return wave_.call.width; }
  ChannelSums At(int channel) const {
    const int64_t i = first_ + channel;
    float sizes[5];
    LASTBIT_UNROLL
    for (int k = 0; k < 5; ++k) sizes[k] = wave_.sizes[k] != nullptr ? wave_.sizes[k][i] : 0;
    ChannelSums sums = Unsplit(channel, wave_.means[i], sizes);
    if (Sums().splits_known) {
      sums.split_total = wave_.split_totals[i];
      sums.split_spread = wave_.split_spreads[i];
    }
    return sums;
  }
  // As if the splits were not known. `sizes` are in the order of Wave::chunk_sizes.
  ChannelSums Unsplit(int channel, double mean, const float (&sizes)[5]) const {
    return {.mean = mean,
            .magnitude = sizes[kMagnitudes],
            .keywise = sizes[kKeywise],
            .flushable = sizes[kFlushable],
            .split_total = sizes[kMagnitudes],
            .squares = sizes[kSquares],
            .split_spread = sizes[kMagnitudes],
            .tilt = sizes[kTilts],
            .chain = wave_.chains != nullptr ? &wave_.chains[first_ + channel] : nullptr};
  }
  double Out(int channel) const { return Reference(wave_.means[first_ + channel]); }
  double Allowance(int channel) const { return wave_.allowances[first_ + channel]; }
  float Stored(int channel) const { return wave_.stored[first_ + channel]; }
  double Error(int channel) const { return wave_.errors[first_ + channel]; }

 private:
  const Wave& wave_;
  int64_t first_;
};

}  // namespace lastbit::cuda
