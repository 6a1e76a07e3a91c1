// From the stored queries and keys to each pair's score, in fp64, and its sum of magnitudes.
#pragma once

#include "verify/ops/attention/cuda/device/queries.cuh"

namespace lastbit::cuda {

inline constexpr int kKeyGroups = kWarp / 8;  // A warp takes 32 keys, eight to a product.

struct ScoreSums {
  double exact[kKeyGroups][4] = {};
  float sizes[kKeyGroups][4] = {};
  float flushable[kKeyGroups][4] = {};
};

template <Reading kReading>
void AddProducts(const Scaled (&query)[4], const Run<kReading, 8>& key, int pair,
                 double (&sums)[4]) {
  MultiplyAdd(sums, {query[0].Exact(), query[1].Exact(), query[2].Exact(), query[3].Exact()},
              {key.Exact(2 * pair), key.Exact(2 * pair + 1)});
}

template <Reading kReading>
void AddScoreStep(const Run<kReading, 8> (&keys)[kKeyGroups], QueryStream<kReading>& queries,
                  bool is_last, float flush_below, ScoreSums& sums) {
  const auto small = [&](float size) { return size < flush_below ? size : 0; };
  LASTBIT_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    Scaled query[4];
    queries.Take(pair, is_last, query);
    float sizes[4];
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) sizes[i] = Tf32Above(FloatOf(SizeBits(query[i].Value())));
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      const Run<kReading, 8>& key = keys[group];
      const float own[2] = {key.Size(2 * pair), key.Size(2 * pair + 1)};
      AddProducts(query, key, pair, sums.exact[group]);
      MultiplyAdd(sums.sizes[group], sizes, own);
      if (flush_below == 0) continue;
      MultiplyAdd(sums.flushable[group], sizes, {small(own[0]), small(own[1])});
      MultiplyAdd(sums.flushable[group],
                  {small(sizes[0]), small(sizes[1]), small(sizes[2]), small(sizes[3])}, own);
    }
  }
}

// With queries in bf16 too, the sizes are multiplied as they are stored, two to a register.
inline void AddScoreStep(const Run<Reading::kBf16, 8> (&keys)[kKeyGroups],
                         QueryStream<Reading::kBf16>& queries, bool is_last, float /*flush_below*/,
                         ScoreSums& sums) {
  constexpr uint32_t kSizes = 0x7FFF7FFF;
  uint32_t sizes[4];
  LASTBIT_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    Scaled query[4];
    queries.Take(pair, is_last, query);
    LASTBIT_UNROLL
    for (int row = 0; row < 2; ++row) {
      sizes[pair % 2 * 2 + row] =
          (BitsOf(query[row].element) >> 16 | BitsOf(query[row + 2].element)) & kSizes;
    }
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      const Run<Reading::kBf16, 8>& key = keys[group];
      AddProducts(query, key, pair, sums.exact[group]);
      if (pair % 2 == 0) continue;
      MultiplyAdd(sums.sizes[group], sizes,
                  {key.TwoCodes(2 * pair - 2) & kSizes, key.TwoCodes(2 * pair) & kSizes});
    }
  }
}

// Of the 32 positions from `first` on, those that lie in [begin, end).
inline uint32_t BitsBetween(int first, int begin, int end) {
  const auto from = [&](int edge) {
    return edge - first < kWarp ? ~0U << Larger(edge - first, 0) : 0;
  };
  return from(begin) & ~from(end);
}

// Where a lane's scores go: it has some of the rows g and g + 8.
class ScorePlaces {
 public:
  // What it needs of the tile.
  struct Bounds {
    int64_t first_pair;
    int first_position, padded, rows;
    int begins[2], ends[2];

    explicit Bounds(const WaveTile& tile)
        : first_pair(tile.first_pair),
          first_position(tile.first_position),
          padded(tile.padded),
          rows(tile.size),
          begins{tile.first[Lane() / 4], tile.first[Lane() / 4 + 8]},
          ends{tile.visible[Lane() / 4], tile.visible[Lane() / 4 + 8]} {}
  };

  // `present` has a bit for each position that has a key.
  ScorePlaces(const Bounds& bounds, int tile, int first, uint32_t present)
      : tile_(tile), rows_(bounds.rows), padded_(bounds.padded) {
    const int position = first - bounds.first_position;
    pair_ = bounds.first_pair + int64_t{Lane() / 4} * padded_ + position + 2 * (Lane() % 4);
    LASTBIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t seen = present & BitsBetween(position, bounds.begins[half], bounds.ends[half]);
      seen_[half] = seen >> 2 * (Lane() % 4);
    }
  }

  int Tile() const { return tile_; }

  template <bool kMayFlush>
  void Write(const Wave& wave, const ScoreSums& sums) const {
    const double scale = wave.precision.score_scale;
    // The matrix unit chops each of a sum's additions, by under 2^-23 of it for each product.
    const auto size_scale =
        static_cast<float>(std::fabs(scale) * (1 + wave.precision.qk_width * 0x1p-23));
    LASTBIT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (Lane() / 4 + 8 * half >= rows_) continue;
      LASTBIT_UNROLL
      for (int group = 0; group < kKeyGroups; ++group) {
        Pack<double, 2> scores;
        Pack<float, 2> sizes;
        Pack<float, 2> flushable;
        LASTBIT_UNROLL
        for (int i = 0; i < 2; ++i) {
          const bool seen = (seen_[half] >> (8 * group + i) & 1) != 0;
          scores.at[i] = seen ? sums.exact[group][2 * half + i] * scale : -INFINITY;
          sizes.at[i] = seen ? sums.sizes[group][2 * half + i] * size_scale : 0;
          flushable.at[i] = sums.flushable[group][2 * half + i] * size_scale;
        }
        const int64_t pair = pair_ + int64_t{8} * half * padded_ + 8 * group;
        Store(wave.scores + pair, scores);
        Store(wave.magnitudes + pair, sizes);
        if (kMayFlush && wave.flushable != nullptr) Store(wave.flushable + pair, flushable);
      }
    }
  }

 private:
  int tile_;
  int rows_;
  int padded_;
  int64_t pair_;
  uint32_t seen_[2];
};

// A warp for each 32 positions. Unless the reading is kAny, the queries are stored as the keys are.
template <Reading kReading>
void Score(const Wave& wave) {
  const int first = WarpInGrid() * kWarp;
  if (first >= wave.positions) return;
  const Operand& keys = wave.call.keys;
  const int tile = wave.tile_of_block[first / kBlockKeys];
  const auto flush_below = static_cast<float>(wave.precision.flush_below);
  Cursor cursors[kKeyGroups];
  const uint8_t* own_key = nullptr;
  Run<kReading, 8> next[kKeyGroups];
  const auto read = [&](const Part& part, int offset) {
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      next[group] = {keys, part, cursors[group], offset + 8 * (Lane() % 4)};
    }
  };
  // Plain keys take few registers, so the next ones are read while these are multiplied.
  constexpr bool kReadsAhead = kReading != Reading::kAny;
  const auto locate = [&](const Part& part) {
    own_key = part.rows[first + Lane()];
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      cursors[group] = CursorAt(part, first + 8 * group + Lane() / 4);
    }
  };
  const auto start = [&](const Part& part) {
    if (kReadsAhead) read(part, 0);
    for (int byte = 0; byte < part.width * part.codes.bits / 8; byte += 128)
      Prefetch(own_key + byte);
  };
  // In this order, the warp waits for memory only twice before it multiplies.
  locate(keys.parts[0]);
  QueryStream<kReading> queries(wave, tile);
  const ScorePlaces::Bounds bounds(wave.tiles[tile]);
  start(keys.parts[0]);
  auto& places = Shared<Pack<ScorePlaces, kThreads>>().at[ThreadIndex()];  // It spares registers.
  places = ScorePlaces(bounds, tile, first, Ballot(own_key != wave.call.zeros));

  int steps_left = wave.call.key_steps;
  ScoreSums sums;
  LargestElement<kReading> largest;
  for (int i = 0; i < keys.count; ++i) {
    const Part& part = keys.parts[i];
    if (i > 0) {
      locate(part);
      start(part);
    }
    for (int offset = 0; offset < part.width; offset += kStepElements) {
      if (!kReadsAhead) read(part, offset);
      const Run<kReading, 8> runs[kKeyGroups] = {next[0], next[1], next[2], next[3]};
      if (kReadsAhead) read(part, offset + kStepElements);
      LASTBIT_UNROLL
      for (const auto& run : runs) largest.Add(run);
      AddScoreStep(runs, queries, --steps_left == 0, flush_below, sums);
    }
  }
  places.Write<kReading != Reading::kBf16>(wave, sums);
  largest.Raise(wave.tile_states[places.Tile()].largest_key);
}

LASTBIT_KERNEL(ScoreBf16, kThreads, 4) { Score<Reading::kBf16>(wave); }
LASTBIT_KERNEL(ScoreFp16, kThreads, 3) { Score<Reading::kFp16>(wave); }
LASTBIT_KERNEL(ScoreAny, kThreads, 3) { Score<Reading::kAny>(wave); }

}  // namespace lastbit::cuda
