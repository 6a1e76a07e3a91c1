// From the stored queries and keys to each pair's score, in fp64, and its sum of magnitudes.
#pragma once

#include "verify/ops/attention/cuda/device/rows.cuh"

namespace lastbit::cuda {

// As KeyRow.
inline int64_t KeyRowAt(const Wave& wave, int tile_index, int position) {
  const Call& call = wave.call;
  const WaveTile& tile = wave.tiles[tile_index];
  if (position < tile.start || position >= tile.length) return -1;
  bool seen = call.mask.entries == nullptr;
  for (int lane = 0; lane < tile.size && !seen; ++lane) {
    seen = RowSlot(wave, tile_index * kTileRows + lane).Sees(position);
  }
  if (!seen) return -1;
  const ListedRequest& request = call.requests[tile.request];
  const int64_t listed = tile.origin + position - request.first_listed;
  const int64_t page = Quotient(listed, request.page_size);
  const int64_t slot =
      call.page_starts[request.first_page + page] + (listed - page * request.page_size);
  return slot < 0 ? -1 : slot * call.kv_heads + tile.kv_head;
}

inline void LocateRow(const Operand& operand, int64_t row, const uint8_t* zeros, int position) {
  for (int i = 0; i < operand.count; ++i) {
    const Part& part = operand.parts[i];
    const Cursor cursor = row < 0 ? Cursor{zeros, zeros} : CursorOfRow(part, row);
    part.rows[position] = cursor.row;
    if (part.scales != nullptr) part.scales[position] = cursor.scales;
  }
}

// A tile's last chunk takes its padding too.
inline int EndOf(const Chunk& chunk, const WaveTile& tile) {
  return chunk.end == tile.length ? tile.padded : chunk.end;
}

// A block for each chunk. No later kernel knows about pages.
LASTBIT_KERNEL(LocateKeys, kThreads, 4) {
  const Chunk chunk = wave.chunks[BlockIndex()];
  const WaveTile& tile = wave.tiles[chunk.tile];
  const int end = EndOf(chunk, tile);
  for (int position = chunk.begin + ThreadIndex(); position < end; position += kThreads) {
    const int64_t row = KeyRowAt(wave, chunk.tile, position);
    const int at = tile.first_position + position;
    LocateRow(wave.call.keys, row, wave.call.zeros, at);
    LocateRow(wave.call.values, row, wave.call.zeros, at);
    if (position % kBlockKeys == 0) wave.tile_of_block[at / kBlockKeys] = chunk.tile;
  }
}

inline int PaddedTo(int count, int multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// In a step, lane (g, t) holds the elements from 8t on, two for each of four products.
inline constexpr int kStepQueries = kTileRows * kStepElements;

// The lane's element of a step.
inline void WriteQuery(const Wave& wave, const RowSlot& slot, int step, Scaled element) {
  const int row = slot.LaneInTile();
  const int holder = row % 8 * 4 + Lane() / 8;
  const int in_run = Lane() % 8;
  const int64_t at = (int64_t{slot.TileIndex()} * wave.call.key_steps + step) * kStepQueries +
                     (in_run / 2 * kWarp + holder) * 4 + in_run % 2 * 2 + row / 8;
  wave.queries[at] = element.element;
  if (wave.query_scales != nullptr) wave.query_scales[at] = element.scale;
}

inline void ClearQuery(const Wave& wave, const RowSlot& slot) {
  for (int step = 0; step < wave.call.key_steps; ++step) WriteQuery(wave, slot, step, {});
}

// As a 13-bit unit sees it. Returns how many of its runs are not all zeros.
inline int WriteUnitQuery(const Wave& wave, const WholeRow& query) {
  const int width = wave.precision.qk_width;
  int used_runs = 0;
  for (int first = 0; first < width; first += kWarp) {
    const int i = first + Lane();
    const Scaled element = i < width ? query[i] : Scaled();
    const float for_unit = wave.call.queries.one_scale_a_row ? element.element : element.Value();
    const uint32_t used = Ballot(for_unit != 0);
    used_runs += (used << kRunLength != 0 ? 1 : 0) + (used >> kRunLength != 0 ? 1 : 0);
    if (i < width) wave.unit_queries[int64_t{WarpInGrid()} * width + i] = for_unit;
  }
  return used_runs;
}

// A warp for each slot. A query that is not finite counts as zeros, and matters only if its row
// turns out to have keys.
LASTBIT_KERNEL(ReadQueries, kThreads, 8) {
  const RowSlot slot(wave, WarpInGrid());
  if (!slot.Exists()) return ClearQuery(wave, slot);
  const WholeRow query(wave.call.queries, slot.Index());
  query.Prefetch();
  const int first_width = wave.call.keys.parts[0].width;
  const int second_part = PaddedTo(first_width, kStepElements);
  uint32_t largest = 0;
  int nonzero = 0;
  for (int step = 0; step < wave.call.key_steps; ++step) {
    const int padded = step * kStepElements + Lane();
    const int i = padded < second_part ? padded : padded - second_part + first_width;
    const int end = padded < second_part ? first_width : wave.precision.qk_width;
    const Scaled element = i < end ? query[i] : Scaled();
    largest = Larger(SizeBits(element.Value()), largest);
    nonzero += std::popcount(Ballot(element.element != 0 && element.scale != 0));
    WriteQuery(wave, slot, step, element);
  }
  largest = WarpMax(largest);
  const bool finite = largest < BitsOf(INFINITY);
  if (!finite) ClearQuery(wave, slot);
  const int used_runs = wave.unit_queries != nullptr ? WriteUnitQuery(wave, query) : 0;
  if (Lane() > 0) return;
  RowState& state = slot.State();
  state.finite_query = finite;
  state.largest_query = finite ? FloatOf(largest) : 0;
  state.nonzero = finite ? nonzero : 0;
  state.used_runs = used_runs;
  state.query_scale = wave.call.queries.one_scale_a_row ? std::fabs(query[0].scale) : 1;
}

inline constexpr int kKeyGroups = kWarp / 8;  // A warp takes 32 keys, eight to a product.

struct ScoreSums {
  double exact[kKeyGroups][4] = {};
  float sizes[kKeyGroups][4] = {};
  float flushable[kKeyGroups][4] = {};
};

// A lane's share of a tile's queries, a step at a time. Each four are read two products ahead.
template <Reading kReading>
class QueryStream {
 public:
  QueryStream(const Wave& wave, int tile)
      : wave_(wave), at_(int64_t{tile} * wave.call.key_steps * kStepQueries + 4 * Lane()) {
    LASTBIT_UNROLL
    for (auto& four : next_) {
      four = Load<Pack<float, 4>>(wave.queries + at_);
      at_ += 4 * kWarp;
    }
  }

  // For each of the step's four products in turn.
  void Take(int product, bool is_last_step, Scaled (&elements)[4]) {
    Pack<float, 4> scales = {1, 1, 1, 1};
    if (kReading == Reading::kAny && wave_.query_scales != nullptr)
      scales = Load<Pack<float, 4>>(wave_.query_scales + at_ - 2 * 4 * kWarp);
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) elements[i] = {next_[product % 2].at[i], scales.at[i]};
    if (!is_last_step || product < 2)
      next_[product % 2] = Load<Pack<float, 4>>(wave_.queries + at_);
    at_ += 4 * kWarp;
  }

 private:
  const Wave& wave_;
  int64_t at_;
  Pack<float, 4> next_[2];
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

inline void SetArithmetic(const Wave& wave, const RowSlot& slot, const RowOrder* order) {
  RowState& state = slot.State();
  const RowArithmetic arithmetic = ArithmeticOf(wave.precision, slot.Keys(), state.nonzero, order);
  KeyRules<1> rules;
  rules.SetArithmetic(0, wave.precision, arithmetic, state.largest_query,
                      FloatOf(slot.OfTile().largest_key));
  state.sums.arithmetic = arithmetic;
  state.rules = rules;
}

// A thread for each slot. The errors of scores do not depend on the row's order, which is measured
// later.
LASTBIT_KERNEL(StartRows, kWarp, 1) {
  const RowSlot slot(wave, BlockIndex() * kWarp + Lane());
  if (!slot.Exists()) return;
  const RowKeys keys = slot.Keys();
  RowSums& sums = slot.State().sums;
  sums.keys = keys.end - keys.begin;
  sums.sink = wave.call.sinks != nullptr ? wave.call.sinks[slot.Head()] : -INFINITY;
  sums.method = wave.method;
  sums.splits_known = keys.splits > 0 || wave.precision.max_splits == 1;
  const RowOrder any_order;
  SetArithmetic(wave, slot, wave.method == BudgetMethod::kMeasured ? &any_order : nullptr);
}

inline ScoreError DotError(const Wave& wave, const KeyRules<1>& rules, int64_t pair,
                           double scaled) {
  const float magnitude = wave.magnitudes[pair];
  const float flushable = wave.flushable != nullptr ? wave.flushable[pair] : 0;
  double sum = rules.WorstAccumulation(0, magnitude, flushable, scaled);
  if (wave.chop_reaches != nullptr)
    sum = rules.ChoppedAccumulation(0, sum, wave.chop_reaches[pair]);
  return PlainScoreError(sum, magnitude);
}

// Once the rules have been applied.
inline ScoreError ScoreErrorAt(const Wave& wave, const KeyRules<1>& rules, int64_t pair) {
  return wave.call.ruled ? wave.score_errors[pair] : DotError(wave, rules, pair, wave.scores[pair]);
}

inline double TiltAt(const Wave& wave, int64_t pair) {
  return (wave.call.ruled ? wave.tilts : wave.scores)[pair];
}

// A block for each slot: the holes of a mask, the cap and the biases.
LASTBIT_KERNEL(ApplyRules, kThreads, 4) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.Exists()) return;
  const Call& call = wave.call;
  Alibi alibi;
  if (call.slopes != nullptr) alibi = {call.slopes[slot.Head()], call.alibi_zeros[slot.Token()]};
  for (int position = ThreadIndex(); position < slot.Tile().padded; position += kThreads) {
    const int64_t pair = slot.FirstPair() + position;
    if (!slot.Sees(position)) {
      wave.scores[pair] = -INFINITY;
      wave.magnitudes[pair] = 0;
    }
    if (!call.ruled) continue;
    ScoreParts parts;
    ScoreError error = {0, 0};
    if (const double scaled = wave.scores[pair]; std::isfinite(scaled)) {
      wave.scores[pair] =
          RuledScore(scaled, wave.precision.softcap, alibi, slot.Tile().origin + position,
                     slot.Entry<float>(call.bias, position, 0), parts);
      const ScoreError dot = DotError(wave, slot.State().rules, pair, scaled);
      error = RuledScoreError(dot, parts, wave.precision);
    }
    wave.tilts[pair] = parts.Tilt();
    wave.cap_slopes[pair] = static_cast<float>(parts.cap_slope);
    wave.score_errors[pair] = error;
  }
}

}  // namespace lastbit::cuda
