// Decodes a wave's queries once, into the order in which the matrix unit takes them.
#pragma once

#include "verify/ops/attention/cuda/device/rows.cuh"

namespace lastbit::cuda {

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

}  // namespace lastbit::cuda
