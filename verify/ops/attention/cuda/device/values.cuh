// The sums over a chunk's values: the reference in fp64, and the budget's in TF32.
#pragma once

#include "verify/ops/attention/cuda/device/scores.cuh"

namespace lastbit::cuda {

inline constexpr int kStepKeys = 16;

// A warp's work: some channels of one chunk. In a step, lane (g, t) holds the keys from 4t on, with
// their factors for the rows g and g + 8, and kCount channels from g kCount on.
template <Reading kReading, int kCount>
class ValueWalk {
 public:
  static constexpr int kChannels = 8 * kCount;

  static bool HasWork(const Wave& wave) {
    return WarpInGrid() / (wave.call.padded_width / kChannels) < wave.chunk_count;
  }

  explicit ValueWalk(const Wave& wave)
      : wave_(wave),
        index_(WarpInGrid() / (wave.call.padded_width / kChannels)),
        padded_(WarpInGrid() % (wave.call.padded_width / kChannels) * kChannels),
        chunk_(wave.chunks[index_]),
        tile_(wave.tiles[chunk_.tile]) {}

  TileState& OfTile() const { return wave_.tile_states[chunk_.tile]; }

  // Calls `step(values, pairs)`, with the first pair that the lane holds of each of its rows.
  template <typename Step>
  void ForEachStep(const Step& step) const {
    const Operand& values = wave_.call.values;
    const int second_part = PaddedTo(values.parts[0].width, kMeanChannels);
    const Part& part = values.parts[padded_ < second_part ? 0 : 1];
    const int offset =
        (padded_ < second_part ? padded_ : padded_ - second_part) + Lane() / 4 * kCount;
    const int first_position = tile_.first_position;
    const auto row_start = [&](int lane) {
      return tile_.first_pair + int64_t{Smaller(lane, tile_.size - 1)} * tile_.padded;
    };
    const int64_t starts[2] = {row_start(Lane() / 4), row_start(Lane() / 4 + 8)};
    Cursor cursors[4];
    const auto locate = [&](int position) {
      LASTBIT_UNROLL
      for (int key = 0; key < 4; ++key) {
        const bool inside = position + key >= chunk_.begin && position + key < chunk_.end;
        cursors[key] = inside ? CursorAt(part, first_position + position + key)
                              : Cursor{wave_.call.zeros, nullptr};
      }
    };
    int first = chunk_.begin / kStepKeys * kStepKeys;
    locate(first + 4 * (Lane() % 4));
    for (; first < chunk_.end; first += kStepKeys) {
      const int position = first + 4 * (Lane() % 4);
      Run<kReading, kCount> runs[4];
      LASTBIT_UNROLL
      for (int key = 0; key < 4; ++key) runs[key] = {values, part, cursors[key], offset};
      locate(position + kStepKeys);
      const int64_t pairs[2] = {starts[0] + position, starts[1] + position};
      step(runs, pairs);
    }
  }

  // A lane ends with 2 kCount consecutive channels of each of its rows.
  template <typename T>
  void Write(const T (&sums)[kCount][4], T* to) const {
    to += tile_.first_partial +
          int64_t{index_ - tile_.first_chunk} * tile_.size * wave_.call.padded_width;
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int lane = Lane() / 4 + i / 2 * 8;
      Pack<T, kCount> channels;
      LASTBIT_UNROLL
      for (int n = 0; n < kCount; ++n) channels.at[n] = sums[n][i];
      if (lane >= tile_.size) continue;
      Store(to + lane * wave_.call.padded_width + padded_ + (2 * (Lane() % 4) + i % 2) * kCount,
            channels);
    }
  }

 private:
  const Wave& wave_;
  int index_;
  int padded_;  // The warp's first channel.
  Chunk chunk_;
  const WaveTile& tile_;
};

template <typename T>
struct StepFactors {
  Pack<T, 4> rows[2];

  StepFactors(const T* factors, const int64_t (&pairs)[2])
      : rows{Load<Pack<T, 4>>(factors + pairs[0]), Load<Pack<T, 4>>(factors + pairs[1])} {}

  // Of the lane's keys `key` and `key + 1`.
  void Multiply(T (&sums)[4], int key, const T (&values)[2]) const {
    MultiplyAdd(sums, {rows[0].at[key], rows[1].at[key], rows[0].at[key + 1], rows[1].at[key + 1]},
                values);
  }
};

template <Reading kReading>
void SumMeans(const Wave& wave) {
  constexpr int kCount = kMeanChannels / 8;
  if (!ValueWalk<kReading, kCount>::HasWork(wave)) return;
  const ValueWalk<kReading, kCount> walk(wave);
  double sums[kCount][4] = {};
  uint32_t largest = 0;
  walk.ForEachStep([&](const auto& values, const auto& pairs) {
    const StepFactors<double> weights(wave.weights, pairs);
    LASTBIT_UNROLL
    for (int key = 0; key < 4; key += 2) {
      LASTBIT_UNROLL
      for (int n = 0; n < kCount; ++n) {
        largest = Larger(Larger(SizeBits(values[key].Value(n)), SizeBits(values[key + 1].Value(n))),
                         largest);
        weights.Multiply(sums[n], key, {values[key].Exact(n), values[key + 1].Exact(n)});
      }
    }
  });
  largest = WarpMax(largest);
  if (Lane() == 0) AtomicMax(&walk.OfTile().largest_value, largest);
  walk.Write(sums, wave.chunk_means);
}

template <Reading kReading>
void SumSizes(const Wave& wave) {
  constexpr int kCount = kSizeChannels / 8;
  if (!ValueWalk<kReading, kCount>::HasWork(wave)) return;
  const ValueWalk<kReading, kCount> walk(wave);
  const auto flush_below = static_cast<float>(wave.precision.flush_below);
  const bool flushes = kReading != Reading::kBf16 && flush_below > 0;
  const bool has_ties = wave.tied != nullptr;
  float sums[5][kCount][4] = {};
  walk.ForEachStep([&](const auto& values, const auto& pairs) {
    const StepFactors<float> weights(wave.narrow_weights, pairs);
    const StepFactors<float> keywise(wave.keywise, pairs);
    // Without ties, their sums are taken of the weights and thrown away, which spares a branch.
    const StepFactors<float> tied(has_ties ? wave.tied : wave.narrow_weights, pairs);
    const StepFactors<float> tilted(has_ties ? wave.tilted : wave.narrow_weights, pairs);
    LASTBIT_UNROLL
    for (int key = 0; key < 4; key += 2) {
      LASTBIT_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const float sizes[2] = {values[key].Size(n), values[key + 1].Size(n)};
        const float first = values[key].Value(n);
        const float second = values[key + 1].Value(n);
        weights.Multiply(sums[0][n], key, sizes);
        keywise.Multiply(sums[1][n], key, sizes);
        tied.Multiply(sums[2][n], key, {Tf32Above(first * first), Tf32Above(second * second)});
        tilted.Multiply(sums[3][n], key, {values[key].Nearest(n), values[key + 1].Nearest(n)});
        if (!flushes) continue;
        const float small[2] = {std::fabs(first) < flush_below ? sizes[0] : 0,
                                std::fabs(second) < flush_below ? sizes[1] : 0};
        weights.Multiply(sums[4][n], key, small);
        keywise.Multiply(sums[4][n], key, small);
      }
    }
  });
  LASTBIT_UNROLL
  for (int i = 0; i < 5; ++i) {
    if (wave.chunk_sizes[i] != nullptr) walk.Write(sums[i], wave.chunk_sizes[i]);
  }
}

LASTBIT_KERNEL(MeansBf16, kThreads, 3) { SumMeans<Reading::kBf16>(wave); }
LASTBIT_KERNEL(MeansFp16, kThreads, 3) { SumMeans<Reading::kFp16>(wave); }
LASTBIT_KERNEL(MeansAny, kThreads, 2) { SumMeans<Reading::kAny>(wave); }
LASTBIT_KERNEL(SizesBf16, kThreads, 3) { SumSizes<Reading::kBf16>(wave); }
LASTBIT_KERNEL(SizesFp16, kThreads, 3) { SumSizes<Reading::kFp16>(wave); }
LASTBIT_KERNEL(SizesAny, kThreads, 2) { SumSizes<Reading::kAny>(wave); }

// A warp for each lane of each chunk.
LASTBIT_KERNEL(SumChunkWeights, kThreads, 4) {
  const Chunk chunk = wave.chunks[WarpInGrid() / kTileRows];
  const RowSlot slot(wave, chunk.tile * kTileRows + WarpInGrid() % kTileRows);
  if (!slot.Exists()) return;
  double sum = 0;
  for (int position = chunk.begin + Lane(); position < chunk.end; position += kWarp) {
    sum += wave.weights[slot.FirstPair() + position];
  }
  Warp::Sum(sum);
  if (Lane() == 0) wave.chunk_weights[WarpInGrid()] = sum;
}

// Where the chunks have their sums of one element.
struct ChunkPlaces {
  int64_t first;
  int64_t stride;
  int count;

  ChunkPlaces(const Wave& wave, const RowSlot& slot, int channel)
      : stride(int64_t{slot.Tile().size} * wave.call.padded_width), count(slot.Tile().chunks) {
    const int width = wave.call.values.parts[0].width;
    const int padded = channel < width ? channel : channel - width + PaddedTo(width, kMeanChannels);
    first = slot.Tile().first_partial + slot.LaneInTile() * wave.call.padded_width + padded;
  }

  int64_t operator[](int chunk) const { return first + chunk * stride; }
  template <typename T>
  double Sum(const T* sums) const {
    double total = 0;
    for (int chunk = 0; sums != nullptr && chunk < count; ++chunk) total += sums[(*this)[chunk]];
    return total;
  }
};

}  // namespace lastbit::cuda
