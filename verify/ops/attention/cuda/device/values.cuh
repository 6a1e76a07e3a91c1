// The sums over a chunk's values: the reference in fp64, and the budget's in TF32.
#pragma once

#include "verify/ops/attention/cuda/device/scores.cuh"

namespace lastbit::cuda {

inline constexpr int kStepKeys = 16;
inline constexpr int kPrefetchedKeys = 128;

// A warp's work: some channels of one chunk. In a step, lane (g, t) holds the keys from 4t on, with
// their factors for the rows g and g + 8, and kCount channels from g kCount on. Its sums are laid
// out [eight rows][two channels], and are of the rows 2t and 2t + 1 of each eight.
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
  // `factors` are the arrays that it reads.
  template <typename T, size_t kArrays, typename Step>
  void ForEachStep(const std::array<const T*, kArrays>& factors, const Step& step) const {
    const Operand& values = wave_.call.values;
    const int second_part = PaddedTo(values.parts[0].width, kMeanChannels);
    const Part& part = values.parts[padded_ < second_part ? 0 : 1];
    const int first_channel = padded_ < second_part ? padded_ : padded_ - second_part;
    const int offset = first_channel + Lane() / 4 * kCount;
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
    const auto prefetch = [&](int first) {
      constexpr int kInLine = 128 / sizeof(T);
      for (int key = Lane() / kTileRows * kInLine;
           padded_ % (4 * kChannels) == 0 && key < kPrefetchedKeys; key += 2 * kInLine) {
        if (first + key >= chunk_.end) break;
        LASTBIT_UNROLL
        for (const T* array : factors)
          Prefetch(array + row_start(Lane() % kTileRows) + first + key);
      }
      const uint8_t* rows[kPrefetchedKeys / kWarp];
      LASTBIT_UNROLL
      for (int i = 0; i < kPrefetchedKeys / kWarp; ++i) {
        rows[i] = part.rows[first_position + Smaller(first + i * kWarp + Lane(), chunk_.end - 1)];
      }
      LASTBIT_UNROLL
      for (const uint8_t* row : rows)
        Prefetch(row + Smaller(first_channel, part.width - 1) * part.codes.bits / 8);
    };
    const int begin = chunk_.begin / kStepKeys * kStepKeys;
    prefetch(begin);
    locate(begin + 4 * (Lane() % 4));
    for (int first = begin; first < chunk_.end; first += kStepKeys) {
      if ((first - begin) % kPrefetchedKeys == kPrefetchedKeys / 2 &&
          first + kPrefetchedKeys / 2 < chunk_.end)
        prefetch(first + kPrefetchedKeys / 2);
      const int position = first + 4 * (Lane() % 4);
      Run<kReading, kCount> runs[4];
      LASTBIT_UNROLL
      for (int key = 0; key < 4; ++key) runs[key] = {values, part, cursors[key], offset};
      locate(position + kStepKeys);
      const int64_t pairs[2] = {starts[0] + position, starts[1] + position};
      step(runs, pairs);
    }
  }

  template <typename T>
  void Write(const T (&sums)[2][kCount / 2][4], T* to) const {
    to += tile_.first_partial +
          int64_t{index_ - tile_.first_chunk} * tile_.size * wave_.call.padded_width;
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int lane = i / 2 * 8 + 2 * (Lane() % 4) + i % 2;
      Pack<T, kCount> channels;
      LASTBIT_UNROLL
      for (int n = 0; n < kCount; ++n) channels.at[n] = sums[i / 2][n / 2][n % 2 * 2 + i % 2];
      if (lane < tile_.size)
        Store(to + lane * wave_.call.padded_width + padded_ + Lane() / 4 * kCount, channels);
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

  // For the lane's keys from `key` on and its channels from `n` on, two of each.
  template <int kPairs>
  void Multiply(T (&sums)[2][kPairs][4], int key, int n, const T (&values)[4]) const {
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i)
      MultiplyAdd(sums[i][n / 2], values, {rows[i].at[key], rows[i].at[key + 1]});
  }
};

template <Reading kReading>
void SumMeans(const Wave& wave) {
  constexpr int kCount = kMeanChannels / 8;
  if (!ValueWalk<kReading, kCount>::HasWork(wave)) return;
  const ValueWalk<kReading, kCount> walk(wave);
  double sums[2][kCount / 2][4] = {};
  LargestElement<kReading> largest;
  walk.ForEachStep(
      std::array<const double*, 1>{wave.weights}, [&](const auto& values, const auto& pairs) {
        const StepFactors<double> weights(wave.weights, pairs);
        LASTBIT_UNROLL
        for (int key = 0; key < 4; key += 2) {
          const auto& one = values[key];
          const auto& other = values[key + 1];
          largest.Add(one);
          largest.Add(other);
          LASTBIT_UNROLL
          for (int n = 0; n < kCount; n += 2) {
            weights.Multiply(sums, key, n,
                             {one.Exact(n), one.Exact(n + 1), other.Exact(n), other.Exact(n + 1)});
          }
        }
      });
  largest.Raise(walk.OfTile().largest_value);
  walk.Write(sums, wave.chunk_means);
}

template <Reading kReading>
void SumSizes(const Wave& wave) {
  constexpr int kCount = kSizeChannels / 8;
  if (!ValueWalk<kReading, kCount>::HasWork(wave)) return;
  const ValueWalk<kReading, kCount> walk(wave);
  const auto flush_below = static_cast<float>(wave.precision.flush_below);
  const bool flushes = kReading != Reading::kBf16 && flush_below > 0;
  // Without ties, their sums are taken of the weights and thrown away, which spares a branch.
  const bool has_ties = wave.tied != nullptr;
  const std::array<const float*, 4> factors = {wave.narrow_weights, wave.keywise,
                                               has_ties ? wave.tied : wave.narrow_weights,
                                               has_ties ? wave.tilted : wave.narrow_weights};
  float sums[5][2][kCount / 2][4] = {};
  walk.ForEachStep(factors, [&](const auto& values, const auto& pairs) {
    const StepFactors<float> weights(factors[0], pairs);
    const StepFactors<float> keywise(factors[1], pairs);
    const StepFactors<float> tied(factors[2], pairs);
    const StepFactors<float> tilted(factors[3], pairs);
    LASTBIT_UNROLL
    for (int key = 0; key < 4; key += 2) {
      LASTBIT_UNROLL
      for (int n = 0; n < kCount; n += 2) {
        float sizes[4], squares[4], nearest[4], small[4];
        LASTBIT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float value = values[key + i / 2].Value(n + i % 2);
          sizes[i] = values[key + i / 2].Size(n + i % 2);
          squares[i] = Tf32Above(value * value);
          nearest[i] = values[key + i / 2].Nearest(n + i % 2);
          small[i] = std::fabs(value) < flush_below ? sizes[i] : 0;
        }
        weights.Multiply(sums[0], key, n, sizes);
        keywise.Multiply(sums[1], key, n, sizes);
        tied.Multiply(sums[2], key, n, squares);
        tilted.Multiply(sums[3], key, n, nearest);
        if (!flushes) continue;
        weights.Multiply(sums[4], key, n, small);
        keywise.Multiply(sums[4], key, n, small);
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
