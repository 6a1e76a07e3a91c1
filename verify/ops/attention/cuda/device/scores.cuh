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
  const int64_t page = listed / request.page_size;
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

// A block for each chunk. No later kernel knows about pages.
LASTBIT_KERNEL(LocateKeys, kThreads, 4) {
  const Chunk chunk = wave.chunks[BlockIndex()];
  const WaveTile& tile = wave.tiles[chunk.tile];
  const int end = chunk.end == tile.length ? tile.padded : chunk.end;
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

inline void WriteQueries(const Wave& wave, const RowSlot& slot, const WholeRow* query) {
  const Operand& keys = wave.call.keys;
  const int second_part = PaddedTo(keys.parts[0].width, kStepElements);
  const int row = slot.LaneInTile();
  for (int step = 0; step < wave.call.key_steps; ++step) {
    const int padded = step * kStepElements + Lane();
    const int i = padded < second_part ? padded : padded - second_part + keys.parts[0].width;
    const int end = padded < second_part ? keys.parts[0].width : wave.precision.qk_width;
    const Scaled element = query != nullptr && i < end ? (*query)[i] : Scaled();
    const int holder = row % 8 * 4 + Lane() / 8;
    const int in_run = Lane() % 8;
    const int64_t first = (int64_t{slot.TileIndex()} * wave.call.key_steps + step) * kStepQueries;
    wave.queries[first + (in_run * kWarp + holder) * 2 + row / 8] = element.Exact();
    wave.query_sizes[first + (in_run / 2 * kWarp + holder) * 4 + in_run % 2 * 2 + row / 8] =
        Tf32Above(std::fabs(element.Value()));
  }
}

// A warp for each slot. A query that is not finite counts as zeros, and matters only if its row
// turns out to have keys.
LASTBIT_KERNEL(ReadQueries, kThreads, 4) {
  const RowSlot slot(wave, WarpInGrid());
  if (!slot.Exists()) return WriteQueries(wave, slot, nullptr);
  const WholeRow query(wave.call.queries, slot.Index());
  const int width = wave.precision.qk_width;
  const bool as_stored = wave.call.queries.one_scale_a_row;
  uint32_t largest = 0;
  int nonzero = 0;
  int used_runs = 0;
  for (int first = 0; first < width; first += kWarp) {
    const int i = first + Lane();
    const Scaled element = i < width ? query[i] : Scaled();
    const float for_unit = as_stored ? element.element : element.Value();
    largest = Larger(SizeBits(element.Value()), largest);
    nonzero += std::popcount(Ballot(element.Exact() != 0));
    const uint32_t used = Ballot(for_unit != 0);
    used_runs += (used << kRunLength != 0 ? 1 : 0) + (used >> kRunLength != 0 ? 1 : 0);
    if (wave.unit_queries != nullptr && i < width) {
      wave.unit_queries[int64_t{WarpInGrid()} * width + i] = for_unit;
    }
  }
  largest = WarpMax(largest);
  const bool finite = largest < BitsOf(INFINITY);
  WriteQueries(wave, slot, finite ? &query : nullptr);
  if (Lane() > 0) return;
  RowState& state = slot.State();
  state.finite_query = finite;
  state.largest_query = finite ? FloatOf(largest) : 0;
  state.nonzero = finite ? nonzero : 0;
  state.used_runs = used_runs;
  state.query_scale = as_stored ? std::fabs(query[0].scale) : 1;
}

inline constexpr int kKeyGroups = kWarp / 8;  // A warp takes 32 keys, eight to a product.

struct ScoreSums {
  double exact[kKeyGroups][4] = {};
  float sizes[kKeyGroups][4] = {};
  float flushable[kKeyGroups][4] = {};
};

template <Reading kReading>
void AddScoreStep(const Run<kReading, 8> (&keys)[kKeyGroups], const double* queries,
                  const float* query_sizes, float flush_below, ScoreSums& sums) {
  const auto small = [&](float size) { return size < flush_below ? size : 0; };
  LASTBIT_UNROLL
  for (int pair = 0; pair < 4; ++pair) {
    const auto first = Load<Pack<double, 2>>(queries + (2 * pair * kWarp + Lane()) * 2);
    const auto second = Load<Pack<double, 2>>(queries + ((2 * pair + 1) * kWarp + Lane()) * 2);
    const auto sizes = Load<Pack<float, 4>>(query_sizes + (pair * kWarp + Lane()) * 4);
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      const Run<kReading, 8>& key = keys[group];
      const float own[2] = {key.Size(2 * pair), key.Size(2 * pair + 1)};
      MultiplyAdd(sums.exact[group], {first.at[0], first.at[1], second.at[0], second.at[1]},
                  {key.Exact(2 * pair), key.Exact(2 * pair + 1)});
      MultiplyAdd(sums.sizes[group], sizes.at, own);
      if (kReading == Reading::kBf16 || flush_below == 0) continue;
      MultiplyAdd(sums.flushable[group], sizes.at, {small(own[0]), small(own[1])});
      MultiplyAdd(sums.flushable[group],
                  {small(sizes.at[0]), small(sizes.at[1]), small(sizes.at[2]), small(sizes.at[3])},
                  own);
    }
  }
}

inline void WriteScores(const Wave& wave, const WaveTile& tile, int first, const ScoreSums& sums) {
  const double scale = wave.precision.score_scale;
  // The matrix unit chops each of a sum's additions, by under 2^-23 of it for each product.
  const auto size_scale =
      static_cast<float>(std::fabs(scale) * (1 + wave.precision.qk_width * 0x1p-23));
  LASTBIT_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int lane = Lane() / 4 + 8 * half;
    if (lane >= tile.size) continue;
    const int begin = tile.first[lane];
    const int end = tile.visible[lane];
    const int64_t first_pair = tile.first_pair + int64_t{lane} * tile.padded;
    const int tile_start = tile.first_position;
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      const int at = first + 8 * group + 2 * (Lane() % 4);
      const int position = at - tile_start;
      const auto rows = Load<Pack<const uint8_t*, 2>>(wave.call.keys.parts[0].rows + at);
      Pack<double, 2> scores;
      Pack<float, 2> sizes;
      Pack<float, 2> flushable;
      LASTBIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const bool seen =
            position + i >= begin && position + i < end && rows.at[i] != wave.call.zeros;
        scores.at[i] = seen ? sums.exact[group][2 * half + i] * scale : -INFINITY;
        sizes.at[i] = seen ? sums.sizes[group][2 * half + i] * size_scale : 0;
        flushable.at[i] = sums.flushable[group][2 * half + i] * size_scale;
      }
      Store(wave.scores + first_pair + position, scores);
      Store(wave.magnitudes + first_pair + position, sizes);
      if (wave.flushable != nullptr) Store(wave.flushable + first_pair + position, flushable);
    }
  }
}

// A warp for each 32 positions.
template <Reading kReading>
void Score(const Wave& wave) {
  const int first = WarpInGrid() * kWarp;
  if (first >= wave.positions) return;
  const Operand& keys = wave.call.keys;
  const int tile = wave.tile_of_block[first / kBlockKeys];
  const auto flush_below = static_cast<float>(wave.precision.flush_below);
  int64_t at = int64_t{tile} * wave.call.key_steps * kStepQueries;
  ScoreSums sums;
  LargestElement<kReading> largest;
  for (int i = 0; i < keys.count; ++i) {
    const Part& part = keys.parts[i];
    const int width = part.width;
    const uint8_t* own_key = part.rows[first + Lane()];
    Cursor cursors[kKeyGroups];
    Run<kReading, 8> next[kKeyGroups];
    const auto read = [&](int offset) {
      LASTBIT_UNROLL
      for (int group = 0; group < kKeyGroups; ++group) {
        next[group] = {keys, part, cursors[group], offset + 8 * (Lane() % 4)};
      }
    };
    LASTBIT_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) {
      cursors[group] = CursorAt(part, first + 8 * group + Lane() / 4);
    }
    for (int byte = 0; byte < width * part.codes.bits / 8; byte += 128) Prefetch(own_key + byte);
    // Plain keys take few registers, so the next ones are read while these are multiplied.
    constexpr bool kReadsAhead = kReading != Reading::kAny;
    if (kReadsAhead) read(0);
    for (int offset = 0; offset < width; offset += kStepElements, at += kStepQueries) {
      if (!kReadsAhead) read(offset);
      const Run<kReading, 8> runs[kKeyGroups] = {next[0], next[1], next[2], next[3]};
      if (kReadsAhead) read(offset + kStepElements);
      LASTBIT_UNROLL
      for (const auto& run : runs) largest.Add(run);
      AddScoreStep(runs, wave.queries + at, wave.query_sizes + at, flush_below, sums);
    }
  }
  largest.Raise(wave.tile_states[tile].largest_key);
  WriteScores(wave, wave.tiles[tile], first, sums);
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
  RowSums sums;
  sums.keys = keys.end - keys.begin;
  if (wave.call.sinks != nullptr) sums.sink = wave.call.sinks[slot.Head()];
  sums.method = wave.method;
  sums.splits_known = keys.splits > 0 || wave.precision.max_splits == 1;
  slot.State().sums = sums;
  const RowOrder any_order;
  SetArithmetic(wave, slot, wave.method == BudgetMethod::kMeasured ? &any_order : nullptr);
}

inline ScoreError DotError(const KeyRules<1>& rules, double scaled, float magnitude,
                           float flushable, const float* chop_reaches, int64_t pair) {
  double sum = rules.WorstAccumulation(0, magnitude, flushable, scaled);
  if (chop_reaches != nullptr) sum = rules.ChoppedAccumulation(0, sum, chop_reaches[pair]);
  return PlainScoreError(sum, magnitude);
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
      const float flushable = wave.flushable != nullptr ? wave.flushable[pair] : 0;
      const ScoreError dot = DotError(slot.State().rules, scaled, wave.magnitudes[pair], flushable,
                                      wave.chop_reaches, pair);
      error = RuledScoreError(dot, parts, wave.precision);
    }
    wave.tilts[pair] = parts.Tilt();
    wave.cap_slopes[pair] = static_cast<float>(parts.cap_slope);
    wave.score_errors[pair] = error;
  }
}

}  // namespace lastbit::cuda
