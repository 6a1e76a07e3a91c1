// From the sums to the allowances, and the tests of elements and of a row's size.
#pragma once

#include "verify/ops/attention/cuda/device/series.cuh"
#include "verify/ops/attention/cuda/device/values.cuh"

namespace lastbit::cuda {

// A thread for each slot.
LASTBIT_KERNEL(FinishRows, kWarp, 1) {
  const RowSlot slot(wave, BlockIndex() * kWarp + Lane());
  if (!slot.Exists()) return;
  RowState& state = slot.State();
  RowSums sums = state.sums;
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
  const bool keeps = wave.chunk_weights != nullptr && slot.Keys().splits > 1;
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
    mean += wave.chunk_means[places[i]];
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

// A block for each slot.
LASTBIT_KERNEL(FindAllowances, kThreads, 4) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.IsWanted()) return;
  const WaveRow row(wave, slot);
  const WholeRow out(wave.call.out, slot.Index());
  for (int channel = ThreadIndex(); channel < row.Width(); channel += kThreads) {
    const int64_t i = slot.FirstElement() + channel;
    const ChunkPlaces places(wave, slot, channel);
    const float stored = out[channel].element;
    double totals[6] = {};
    for (int chunk = 0; chunk < places.count; ++chunk) {
      totals[5] += wave.chunk_means[places[chunk]];
      LASTBIT_UNROLL
      for (int k = 0; k < 5; ++k) {
        totals[k] += wave.chunk_sizes[k] != nullptr ? wave.chunk_sizes[k][places[chunk]] : 0;
      }
    }
    ChannelSums sums = {.mean = totals[5],
                        .magnitude = totals[0],
                        .keywise = totals[1],
                        .flushable = totals[4],
                        .split_total = totals[0],
                        .squares = totals[2],
                        .split_spread = totals[0],
                        .tilt = totals[3],
                        .chain = wave.chains != nullptr ? &wave.chains[i] : nullptr};
    if (row.Sums().splits_known) AddSplits(wave, slot, places, sums);
    const double reference = row.Reference(sums.mean);
    const double allowance = row.AllowanceOf(sums).Total();
    const double error =
        JudgedOutput(wave.output_rules, wave.precision, stored, reference) - reference;

    const double fields[] = {sums.mean,        sums.magnitude, sums.keywise,      sums.flushable,
                             sums.split_total, sums.squares,   sums.split_spread, sums.tilt};
    LASTBIT_UNROLL
    for (int k = 0; k < 8; ++k) wave.sums[k][i] = fields[k];
    wave.allowances[i] = allowance;
    wave.errors[i] = error;
    wave.stored[i] = stored;
    if (wave.directions[0] != nullptr)
      wave.directions[0][i] = static_cast<float>(SizeDirection(error, allowance));
  }
}

// A warp for each slot.
LASTBIT_KERNEL(TestElements, kThreads, 4) {
  const RowSlot slot(wave, WarpInGrid());
  if (!slot.Exists()) return;
  RowState& state = slot.State();
  const WaveRow row(wave, slot);
  const OutputCheck outputs = CheckOutputs(row, wave.output_rules, state.largest_output);
  const double ratio = Larger(Larger(outputs.check.ratio, state.checks[kLseTest].ratio), 0.0);
  const bool noisy =
      wave.method == BudgetMethod::kQuadrature && ratio <= 1 && IsNoisy(row, slot.Tile().length);
  const RowTrends trends = wave.tests_pools ? FitTrends(row) : RowTrends();
  if (Lane() > 0) return;
  if (noisy) AtomicMax(&slot.OfTile().noisy, 1);
  state.checks[kOutputTest] = outputs.check;
  state.excused = outputs.excused;
  wave.row_ratios[slot.Index()] = RowRatio(ratio);
  wave.judged_rows[slot.Index()] = JudgedRow::Of(outputs, trends);
  if (wave.tests_pools) wave.row_fits[slot.Index()] = trends.fits;
}

// As TieSums. Lanes add when they like, so each lists what it has until all come to take.
class ChannelClasses {
 public:
  struct Totals {
    double largest;
  };

  void Add(int tie_class, double size) {
    room_.classes[count_][Lane()] = static_cast<uint16_t>(tie_class);
    room_.sizes[count_++][Lane()] = static_cast<float>(size);
  }

  Totals Take() {
    for (int i = Lane(); i < kMostTieClasses; i += kWarp) room_.sums[i] = 0;
    SyncWarp();
    for (uint32_t i = 0, most = WarpMax(count_); i < most; ++i) {
      AddToClass(room_.sums, i < count_ ? room_.classes[i][Lane()] : 0,
                 i < count_ ? room_.sizes[i][Lane()] : 0);
    }
    uint32_t largest = 0;
    for (int i = Lane(); i < kMostTieClasses; i += kWarp)
      largest = Larger(BitsOf(room_.sums[i]), largest);
    return {FloatOf(WarpMax(largest))};
  }

 private:
  struct Room {
    float sums[kMostTieClasses];
    float sizes[kMostChannels / kWarp][kWarp];
    uint16_t classes[kMostChannels / kWarp][kWarp];
  };
  Room& room_ = Shared<Room>();
  uint32_t count_ = 0;
};

// A block of one warp for each slot.
LASTBIT_KERNEL(TestSizes, kWarp, 1) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.Exists() || slot.State().factors.exact) return;
  const WaveRow row(wave, slot);
  const float* components = wave.directions[0] + slot.FirstElement();
  const auto direction = [&](int channel) { return components[channel]; };
  const Centres centres = CentresOf(row, direction);
  const auto u = static_cast<float>(wave.precision.weight_roundoff);
  const float summed = wave.precision.rounded_denominator ? 1 : 0;
  const int64_t end = slot.FirstPair() + slot.Tile().length;
  double keys = 0;
  for (int64_t pair = slot.FirstPair() + Lane(); pair < end; pair += kWarp) {
    keys += KeySize(wave.key_errors[pair], ProjectedAt(wave, 0, pair, centres), u, summed);
  }
  Warp::Sum(keys);
  ChannelClasses classes;
  const RowCheck check = CheckSize(TestSize(row, direction, keys, centres.Size(), classes));
  if (Lane() > 0) return;
  slot.State().checks[kSizeTest] = check;
  float& ratio = wave.row_ratios[slot.Index()];
  ratio = Larger(RowRatio(check.ratio), ratio);
}

// The first of the worst rows.
struct WorstRow {
  double ratio = -1;
  int slot = 0;
  int failed = 0;

  void Merge(const WorstRow& other) {
    const int total = failed + other.failed;
    if (other.ratio > ratio || (other.ratio == ratio && other.slot < slot)) *this = other;
    failed = total;
  }
};

// A block for each kSummaryRows slots. Three warps take a test each, and the last counts rows.
LASTBIT_KERNEL(Summarize, kThreads, 1) {
  Summary& summary = wave.summaries[BlockIndex()];
  const int test = WarpInBlock();
  WorstRow worst;
  int weighted = 0;
  int excused = 0;
  for (int i = Lane(); i < kSummaryRows; i += kWarp) {
    const int index = BlockIndex() * kSummaryRows + i;
    const RowSlot slot(wave, index);
    const bool exists = slot.Exists();
    if (test == kRowTests) {
      weighted += std::popcount(Ballot(exists && !slot.State().factors.exact));
      excused += std::popcount(Ballot(exists && slot.State().excused));
    } else if (exists) {
      worst.Merge({slot.State().checks[test].ratio, index, slot.State().checks[test].failed});
    }
  }
  Warp::Merge(worst);
  if (Lane() > 0) return;
  if (test == kRowTests) {
    summary.weighted_rows = weighted;
    summary.nan_empty_rows = excused;
    return;
  }
  Summary::Worst& found = summary.tests[test];
  found = {};
  if (worst.ratio < 0) return;
  const RowSlot slot(wave, worst.slot);
  const WaveRow row(wave, slot);
  found.check = slot.State().checks[test];
  found.failed = worst.failed;
  found.row = slot.Index();
  found.empty_row = row.Sums().empty;
  if (test == kOutputTest) found.terms = row.AllowanceOf(row.At(found.check.channel));
  if (test == kLseTest) found.terms = row.LseAllowance(wave.output_rules.lse_format);
}

}  // namespace lastbit::cuda
