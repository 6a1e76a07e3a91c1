// From the chunks' sums to each element's reference and allowance.
#pragma once

#include "verify/ops/attention/cuda/device/values.cuh"

namespace lastbit::cuda {

// A thread for each slot.
LASTBIT_KERNEL(FinishRows, kWarp, 1) {
  const RowSlot slot(wave, BlockIndex() * kWarp + Lane());
  if (!slot.Exists()) return;
  const WaveTile& tile = slot.Tile();
  KeySums totals;
#pragma GCC unroll 4
  for (int chunk = tile.first_chunk; chunk < tile.first_chunk + tile.chunks; ++chunk)
    AddDoubles(totals, wave.chunk_errors[chunk * kTileRows + slot.LaneInTile()]);
  RowState& state = slot.State();
  RowSums sums = state.sums;
  state.sums.totals = sums.totals = totals;
  state.sums.largest_value = sums.largest_value = FloatOf(slot.OfTile().largest_value);
  RowFactors factors;
  const RowAllowances row(sums, factors, wave.precision);
  state.factors = factors = row.FindFactors();
  state.largest_output = row.LargestOutput();
  state.checks = {};
  state.excused = false;
  if (wave.tests_elements && wave.output_rules.has_lse) {
    state.checks[kLseTest] = CheckLse(row, wave.output_rules, wave.call.lse[slot.Index()]);
  }
}

// Sets P and R from the splits' shares of the mean. A partial is rounded after it is divided by its
// own weight, so that is what must tie. The kept partials and their classes take the places of the
// first chunks' sums.
inline void AddSplits(const Wave& wave, const RowSlot& slot, const ChunkPlaces& places,
                      ChannelSums& sums) {
  const bool keeps = wave.keeps_partials && slot.Keys().splits > 1;
  const double inverse_sum = slot.State().largest_weight;
  double* sizes = wave.chunk_means;
  float* classes = wave.chunk_sizes[0];
  double mean = 0;
  double weight = 0;
  double kept_size = 0;
  int splits = 0;
  int kept = 0;
  sums.split_total = 0;
  for (int i = 0; i < places.count; ++i) {
    const int chunk = slot.Tile().first_chunk + i;
    mean += inverse_sum * wave.chunk_means[places[i]];
    if (keeps) weight += wave.chunk_weights[chunk * kTileRows + slot.LaneInTile()];
    if (!wave.chunks[chunk].ends_split) continue;
    sums.split_total += std::fabs(mean);
    if (keeps && splits++ < kMostKeptPartials && mean != 0) {
      kept_size += sizes[places[kept]] = std::fabs(mean);
      classes[places[kept++]] =
          static_cast<float>(TieClass(mean / weight, wave.precision.out_format));
    }
    mean = weight = 0;
  }
  // The sum over classes of their squares, as a sum over the pairs of partials in one class.
  double squares = 0;
  for (int i = 0; i < kept; ++i) {
    double tied = 0;
    for (int j = 0; j < i; ++j)
      tied += classes[places[j]] == classes[places[i]] ? sizes[places[j]] : 0;
    squares += sizes[places[i]] * (sizes[places[i]] + 2 * tied);
  }
  sums.split_spread = SpreadOfPartials(std::sqrt(squares), sums.split_total, kept_size);
}

// `sizes` are in the order of Wave::chunk_sizes.
inline void FindAllowance(const Wave& wave, const RowSlot& slot, int channel, double mean,
                          const float (&sizes)[5], float stored) {
  const WaveRow row(wave, slot);
  const int64_t i = slot.FirstElement() + channel;
  ChannelSums sums = row.Unsplit(channel, mean, sizes);
  if (row.Sums().splits_known) AddSplits(wave, slot, ChunkPlaces(wave, slot, channel), sums);
  const double reference = row.Reference(mean);
  const double allowance = row.AllowanceOf(sums).Total();
  const double error =
      JudgedOutput(wave.output_rules, wave.precision, stored, reference) - reference;

  if (row.Sums().splits_known) {
    wave.split_totals[i] = sums.split_total;
    wave.split_spreads[i] = sums.split_spread;
  }
  wave.means[i] = mean;
  LASTBIT_UNROLL
  for (int k = 0; k < 5; ++k) {
    if (wave.sizes[k] != nullptr) wave.sizes[k][i] = sizes[k];
  }
  wave.allowances[i] = allowance;
  wave.errors[i] = error;
  wave.stored[i] = stored;
  if (wave.directions[0] != nullptr)
    wave.directions[0][i] = static_cast<float>(SizeDirection(error, allowance));
}

// A warp for each kBlockChannels of each slot. A lane reads the sums of four channels side by side,
// so as to wait for memory only once.
LASTBIT_KERNEL(FindAllowances, kThreads, 5) {
  constexpr int kChannels = kBlockChannels / kWarp;
  const int width = wave.call.width;
  const int warps = PaddedTo(width, kBlockChannels) / kBlockChannels;
  const RowSlot slot(wave, WarpInGrid() / warps);
  if (!slot.IsWanted()) return;
  const int first = WarpInGrid() % warps * kBlockChannels + Lane();
  const WholeRow out(wave.call.out, slot.Index());
  out.Prefetch();
  const ChunkPlaces row_start(wave, slot, 0);
  int offsets[kChannels];
  LASTBIT_UNROLL
  for (int n = 0; n < kChannels; ++n)
    offsets[n] = PaddedChannel(wave.call, Smaller(first + n * kWarp, width - 1));
  double totals[kChannels][6] = {};
  for (int chunk = 0; chunk < row_start.count; ++chunk) {
    double means[kChannels];
    float sizes[kChannels][5];
    LASTBIT_UNROLL
    for (int n = 0; n < kChannels; ++n) {
      const int64_t at = row_start[chunk] + offsets[n];
      means[n] = Load<double>(wave.chunk_means + at);
      LASTBIT_UNROLL
      for (int k = 0; k < 5; ++k)
        sizes[n][k] = wave.chunk_sizes[k] != nullptr ? Load<float>(wave.chunk_sizes[k] + at) : 0;
    }
    LASTBIT_UNROLL
    for (int n = 0; n < kChannels; ++n) {
      totals[n][5] += means[n];
      LASTBIT_UNROLL
      for (int k = 0; k < 5; ++k) totals[n][k] += sizes[n][k];
    }
  }

  struct Waiting {
    double means[kChannels][kThreads];
    float sizes[kChannels][kThreads][5];
  };
  auto& waiting = Shared<Waiting>();
  // The matrix unit chops each of a sum's additions, by under 2^-23 of it for each product.
  const double unchopped = 1 + Smaller(wave.chunk_length, slot.Tile().length) * 0x1p-23;
  // It also chops the squares of the values to TF32.
  const double raised[5] = {unchopped, unchopped, unchopped * (1 + 0x1p-10), 1, unchopped};
  LASTBIT_UNROLL
  for (int n = 0; n < kChannels; ++n) {
    waiting.means[n][ThreadIndex()] = totals[n][5] * slot.State().largest_weight;
    LASTBIT_UNROLL
    for (int k = 0; k < 5; ++k)
      waiting.sizes[n][ThreadIndex()][k] = static_cast<float>(totals[n][k] * raised[k]);
  }
  LASTBIT_DO_NOT_UNROLL
  for (int n = 0; n < kChannels && first + n * kWarp < width; ++n) {
    const int channel = first + n * kWarp;
    FindAllowance(wave, slot, channel, waiting.means[n][ThreadIndex()],
                  waiting.sizes[n][ThreadIndex()], out[channel].element);
  }
}

}  // namespace lastbit::cuda
