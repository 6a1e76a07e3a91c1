// The tests of elements and of a row's size, and the worst of what they find.
#pragma once

#include "verify/ops/attention/cuda/device/series.cuh"

namespace lastbit::cuda {

// A warp for each slot.
LASTBIT_KERNEL(TestElements, kThreads, 4) {
  const RowSlot slot(wave, WarpInGrid());
  if (!slot.Exists()) return;
  RowState& state = slot.State();
  const WaveRow row(wave, slot);
  for (int channel = 4 * Lane(); channel < row.Width(); channel += 4 * kWarp) {
    const int64_t i = slot.FirstElement() + channel;
    PrefetchNear(wave.means + i);
    PrefetchNear(wave.allowances + i);
    PrefetchNear(wave.errors + i);
    PrefetchNear(wave.stored + i);
    PrefetchNear(wave.sizes[kMagnitudes] + i);
    if (wave.sizes[kTilts] != nullptr) PrefetchNear(wave.sizes[kTilts] + i);
  }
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
    room_.sums.Clear(kMostTieClasses);
    for (uint32_t i = 0, most = WarpMax(count_); i < most; ++i) {
      room_.sums.Add(i < count_ ? room_.classes[i][Lane()] : 0,
                     i < count_ ? room_.sizes[i][Lane()] : 0);
    }
    uint32_t largest = 0;
    room_.sums.ForEach(kMostTieClasses, [&](float sum) { largest = Larger(BitsOf(sum), largest); });
    return {FloatOf(WarpMax(largest))};
  }

 private:
  struct Room {
    ClassSums sums;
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
