// The sums over a chunk's values: the reference in fp64, and the budget's in TF32.
#pragma once

#include "verify/ops/attention/cuda/device/key_factors.cuh"

namespace lastbit::cuda {

// A block takes kBlockChannels of one chunk. It has two teams of kThreads, so that the matrix unit
// stays busy: one makes the factors and takes a few of the sums, and the other fetches the values
// and takes the rest. Each of a team's warps has a quarter of the channels. In a step, lane (g, t)
// holds the keys from 4t on, with their factors for the rows g and g + 8, and four channels from 4g
// on.
inline constexpr int kWarpChannels = kBlockChannels / (kThreads / kWarp);

inline int InTeam() { return ThreadIndex() % kThreads; }

struct ValueBlock {
  int chunk;
  int padded;  // Its first channel, in a chunk's sums
  int offset;  // and in its part.
  const Part* part;
  int channels;  // That the part has from there on.
  int begin;     // Its stages cover these positions of the wave.
  int end;

  explicit ValueBlock(const Wave& wave) {
    const Call& call = wave.call;
    chunk = BlockIndex() / (call.padded_width / kBlockChannels);
    padded = BlockIndex() % (call.padded_width / kBlockChannels) * kBlockChannels;
    const WaveTile& tile = wave.tiles[wave.chunks[chunk].tile];
    begin = tile.first_position + wave.chunks[chunk].begin / kStageKeys * kStageKeys;
    end = tile.first_position + EndOf(wave.chunks[chunk], tile);
    const int second_part = PaddedTo(call.values.parts[0].width, kBlockChannels);
    offset = padded < second_part ? padded : padded - second_part;
    part = &call.values.parts[padded < second_part ? 0 : 1];
    channels = part->width - offset;
  }

  // The warps take turns at having the last channels, which narrow values lack.
  static int WarpChannel() {
    return (WarpInBlock() + BlockIndex()) * kWarpChannels % kBlockChannels;
  }
  static int LaneChannel() { return WarpChannel() + Lane() / 4 * 4; }
};

// Plain values are copied to shared memory a stage ahead, in pieces of 16 bytes.
template <Reading kReading>
class StagedValues {
 public:
  StagedValues(const Wave& /*wave*/, const ValueBlock& block)
      : block_(block),
        written_(Offset(InTeam() / 4, InTeam() % 4 * 8)),
        read_(Offset(Lane() % 4 * 4, ValueBlock::LaneChannel())) {}

  // One team calls this for each stage in turn, and then Locate for the next.
  void Fetch(int turn) const {
    const int first = InTeam() % 4 * 8;
    const uint8_t* from = row_ + 2 * (block_.offset + first);
    LASTBIT_UNROLL
    for (int channel = 0; channel < kBlockChannels; channel += kWarpChannels) {
      StartCopy(Stage(turn) + written_ + 2 * channel, from + 2 * channel,
                first + channel < block_.channels);
    }
  }
  void Locate(int first) {
    if (first < block_.end) row_ = Load<const uint8_t*>(block_.part->rows + first + InTeam() / 4);
  }

  // `key` counts from the lane's first in the step.
  Run<kReading, 4> Read(int turn, int /*first*/, int step, int key) const {
    return Run<kReading, 4>(Stage(turn) + read_ + step * Offset(kStepKeys, 0) + Offset(key, 0));
  }

 private:
  // Each four keys are followed by a gap, so that the lanes that read meet in no bank.
  static constexpr int kFourKeys = 4 * 2 * kBlockChannels + 32;
  using Stages = Pack<uint8_t, 2 * kStageKeys / 4 * kFourKeys>;

  static int Offset(int key, int channel) {
    return key / 4 * kFourKeys + 2 * (key % 4 * kBlockChannels + channel);
  }
  static uint8_t* Stage(int turn) { return Shared<Stages>().at + turn * Offset(kStageKeys, 0); }

  const ValueBlock& block_;
  int written_;
  int read_;
  const uint8_t* row_ = nullptr;
};

// Others are only brought near, and decoded as they are read.
template <>
class StagedValues<Reading::kAny> {
 public:
  StagedValues(const Wave& wave, const ValueBlock& block)
      : values_(wave.call.values), block_(block) {}

  void Fetch(int /*turn*/) const {
    const Part& part = *block_.part;
    const int channel = Smaller(block_.offset + ValueBlock::WarpChannel(), part.width - 1);
    PrefetchNear(next_.row + channel * part.codes.bits / 8);
    if (next_.scales != nullptr) PrefetchNear(next_.scales);
  }
  void Locate(int first) {
    if (first < block_.end) next_ = CursorAt(*block_.part, first + Lane());
  }

  Run<Reading::kAny, 4> Read(int /*turn*/, int first, int step, int key) const {
    const Part& part = *block_.part;
    return {values_, part, CursorAt(part, first + step * kStepKeys + Lane() % 4 * 4 + key),
            block_.offset + ValueBlock::LaneChannel()};
  }

 private:
  const Operand& values_;
  const ValueBlock& block_;
  Cursor next_ = {};
};

// A lane's sums of one kind. They are laid out [eight rows][two channels], and are of the rows 2t
// and 2t + 1 of each eight.
template <typename T>
class LaneSums {
 public:
  // For two of the lane's keys. `value(key, n)` is what their factors multiply.
  template <typename Value>
  void Add(const Pack<T, 2>& low_row, const Pack<T, 2>& high_row, const Value& value) {
    LASTBIT_UNROLL
    for (int n = 0; n < 4; n += 2) {
      const T values[4] = {value(0, n), value(0, n + 1), value(1, n), value(1, n + 1)};
      MultiplyAdd(sums_[0][n / 2], values, low_row.at);
      MultiplyAdd(sums_[1][n / 2], values, high_row.at);
    }
  }

  void Write(const Wave& wave, const ValueBlock& block, T* to) const {
    if (to == nullptr) return;
    const WaveTile& tile = wave.tiles[wave.chunks[block.chunk].tile];
    const int stride = wave.call.padded_width;
    to += tile.first_partial + int64_t{block.chunk - tile.first_chunk} * tile.size * stride +
          block.padded + ValueBlock::LaneChannel();
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + 2 * (Lane() % 4) + i % 2;
      Pack<T, 4> channels;
      LASTBIT_UNROLL
      for (int n = 0; n < 4; ++n) channels.at[n] = sums_[i / 2][n / 2][n % 2 * 2 + i % 2];
      if (row < tile.size) Store(to + row * stride, channels);
    }
  }

 private:
  T sums_[2][2][4] = {};
};

// The sums of one team, which has a bit in `kKinds` for each.
template <Reading kReading, uint32_t kKinds>
class TeamSums {
 public:
  TeamSums(const Wave& wave, const ValueBlock& block)
      : wave_(wave), block_(block), has_channels_(ValueBlock::WarpChannel() < block.channels) {}

  // Sums that the wave has no use for are taken too and thrown away, which spares branches.
  void AddStage(const StageFactors& stage, const StagedValues<kReading>& values, int turn,
                int first) {
    if (!has_channels_) return;
    LASTBIT_DO_NOT_UNROLL
    for (int step = 0; step < 2; ++step) {
      LASTBIT_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        AddTwoKeys(stage, step, pair,
                   {values.Read(turn, first, step, 2 * pair),
                    values.Read(turn, first, step, 2 * pair + 1)});
      }
    }
  }

  void Write() const {
    if (!has_channels_) return;
    LASTBIT_UNROLL
    for (int kind = 0; kind < kMeans; ++kind) {
      if (Has(kind)) sizes_[kind].Write(wave_, block_, wave_.chunk_sizes[kind]);
    }
    if (!Has(kMeans)) return;
    means_.Write(wave_, block_, wave_.chunk_means);
    largest_.Raise(wave_.tile_states[wave_.chunks[block_.chunk].tile].largest_value);
  }

 private:
  static constexpr bool Has(int kind) {
    return (kKinds >> kind & 1) != 0 && (kind != kFlushable || kReading != Reading::kBf16);
  }

  void AddTwoKeys(const StageFactors& stage, int step, int pair,
                  const Run<kReading, 4> (&values)[2]) {
    const int low = 2 * step * kWarp + Lane();
    const int high = low + kWarp;
    const auto add = [&](int kind, int factors, const auto& value) {
      if (!Has(kind)) return;
      sizes_[kind].Add(stage.sizes[factors][pair][low], stage.sizes[factors][pair][high], value);
    };
    if (Has(kMeans)) {
      means_.Add(stage.exponentials[pair][low], stage.exponentials[pair][high],
                 [&](int key, int n) { return values[key].Exact(n); });
      largest_.Add(values[0]);
      largest_.Add(values[1]);
    }
    const auto size = [&](int key, int n) { return values[key].Size(n); };
    add(kTilts, kTilts, [&](int key, int n) { return values[key].Nearest(n); });
    add(kMagnitudes, kMagnitudes, size);
    add(kKeywise, kKeywise, size);
    add(kSquares, kSquares,
        [&](int key, int n) { return values[key].Value(n) * values[key].Value(n); });
    if (!Has(kFlushable) || wave_.chunk_sizes[kFlushable] == nullptr) return;
    const auto flush_below = static_cast<float>(wave_.precision.flush_below);
    const auto small = [&](int key, int n) {
      return std::fabs(values[key].Value(n)) < flush_below ? size(key, n) : 0;
    };
    add(kFlushable, kMagnitudes, small);
    add(kFlushable, kKeywise, small);
  }

  const Wave& wave_;
  const ValueBlock& block_;
  bool has_channels_;
  LaneSums<double> means_;
  LaneSums<float> sizes_[kMeans];
  LargestElement<kReading> largest_;
};

using TwoStages = Pack<StageFactors, 2>;

// The teams meet at a barrier for each stage, and one after them.
template <Reading kReading, uint32_t kKinds>
void MakeFactorsAndSum(const Wave& wave, const ValueBlock& block) {
  constexpr bool kMayFlush = kReading != Reading::kBf16;
  auto& stages = Shared<TwoStages>().at;
  const Chunk chunk = wave.chunks[block.chunk];
  FactorMaker maker(wave, chunk, block.padded == 0);
  const int begin = chunk.begin / kStageKeys * kStageKeys;
  const int end = begin + block.end - block.begin;
  FactorMaker::Keys keys = maker.Read<kMayFlush>(begin);
  const StagedValues<kReading> values(wave, block);
  TeamSums<kReading, kKinds> sums(wave, block);
  for (int first = begin, turn = 0; first < end; first += kStageKeys, turn ^= 1) {
    maker.Make<kMayFlush>(first, keys, stages[turn]);
    SyncTeams();
    if (wave.chunk_sizes[kMagnitudes] != nullptr)
      sums.AddStage(stages[turn], values, turn, block.begin + first - begin);
  }
  maker.WriteSums(block.chunk);
  sums.Write();
}

template <Reading kReading, uint32_t kKinds>
void FetchValuesAndSum(const Wave& wave, const ValueBlock& block) {
  StagedValues<kReading> values(wave, block);
  const auto fetch = [&](int first, int turn) {
    if (first >= block.end) return;
    values.Fetch(turn);
    values.Locate(first + kStageKeys);
  };
  values.Locate(block.begin);
  fetch(block.begin, 0);
  TeamSums<kReading, kKinds> sums(wave, block);
  for (int first = block.begin, turn = 0; first < block.end; first += kStageKeys, turn ^= 1) {
    FinishCopies();
    SyncTeams();
    fetch(first + kStageKeys, turn ^ 1);
    sums.AddStage(Shared<TwoStages>().at[turn], values, turn, first);
  }
  SyncTeams();
  sums.Write();
}

template <Reading kReading>
void SumValues(const Wave& wave) {
  constexpr uint32_t kOfMakers = 1 << kSquares | 1 << kTilts | 1 << kFlushable;
  const ValueBlock block(wave);
  if (Uniform(ThreadIndex() / kThreads) == 0) {
    MakeFactorsAndSum<kReading, kOfMakers>(wave, block);
  } else {
    FetchValuesAndSum<kReading, ~kOfMakers>(wave, block);
  }
}

LASTBIT_KERNEL(SumValuesBf16, kValueThreads, 2) { SumValues<Reading::kBf16>(wave); }
LASTBIT_KERNEL(SumValuesFp16, kValueThreads, 2) { SumValues<Reading::kFp16>(wave); }
LASTBIT_KERNEL(SumValuesAny, kValueThreads, 1) { SumValues<Reading::kAny>(wave); }

// A warp for each lane of each chunk.
LASTBIT_KERNEL(SumChunkWeights, kThreads, 4) {
  const Chunk chunk = wave.chunks[WarpInGrid() / kTileRows];
  const RowSlot slot(wave, chunk.tile * kTileRows + WarpInGrid() % kTileRows);
  if (!slot.Exists()) return;
  double sum = 0;
  for (int position = chunk.begin + Lane(); position < chunk.end; position += kWarp) {
    sum += wave.exponentials[slot.FirstPair() + position];
  }
  Warp::Sum(sum);
  if (Lane() == 0) wave.chunk_weights[WarpInGrid()] = sum * slot.State().largest_weight;
}

inline int PaddedChannel(const Call& call, int channel) {
  const int width = call.values.parts[0].width;
  return channel < width ? channel : channel - width + PaddedTo(width, kBlockChannels);
}

// Where the chunks have their sums of one element.
struct ChunkPlaces {
  int64_t first;
  int64_t stride;
  int count;

  ChunkPlaces(const Wave& wave, const RowSlot& slot, int channel)
      : first(slot.Tile().first_partial + slot.LaneInTile() * wave.call.padded_width +
              PaddedChannel(wave.call, channel)),
        stride(int64_t{slot.Tile().size} * wave.call.padded_width),
        count(slot.Tile().chunks) {}

  int64_t operator[](int chunk) const { return first + chunk * stride; }
  template <typename T>
  double Sum(const T* sums) const {
    double total = 0;
#pragma GCC unroll 16
    for (int chunk = 0; chunk < count; ++chunk) total += sums[(*this)[chunk]];
    return total;
  }
};

}  // namespace lastbit::cuda
