// What has to be known of a whole row before its keys can be weighed: its top, its sum and its
// ties.
#pragma once

#include "verify/ops/attention/budget/formulas/row_order.h"
#include "verify/ops/attention/cuda/device/score_errors.cuh"
#include "verify/ops/attention/cuda/device/ties.cuh"

namespace lastbit::cuda {

// 2^(j / 16). The 16 of them fill the banks of shared memory once, so no two lanes meet in one.
struct PowersOfTwo {
  static constexpr int kCount = 16;
  double at[kCount];
};

// e^x as 2^(n / 16) e^r, within a few ulp and 2^-55 |x|. It takes a quarter of the instructions of
// CUDA's own. Below kLowestExponent its result means nothing.
inline constexpr float kLowestExponent = -700;
inline double Exponential(double x, const PowersOfTwo& powers) {
  constexpr int kCount = PowersOfTwo::kCount;
  constexpr double kRounder = 0x1.8p52;  // Leaves n in a sum's low bits.
  const double shifted = std::fma(x, kCount * std::numbers::log2e, kRounder);
  const double r = std::fma(shifted - kRounder, -std::numbers::ln2 / kCount, x);
  const auto n = static_cast<uint32_t>(std::bit_cast<uint64_t>(shifted));
  const double power = std::bit_cast<double>(std::bit_cast<uint64_t>(powers.at[n % kCount]) +
                                             (uint64_t{n / kCount << 20} << 32));
  const double square = r * r;  // (ln 2 / 32)^7 / 7! < 2^-50.
  const double high = std::fma(square, 1 / 720.0, std::fma(r, 1 / 120.0, 1 / 24.0));
  const double series = std::fma(square, std::fma(square, high, std::fma(r, 1 / 6.0, 0.5)), r);
  return std::fma(power, series, power);
}

// A warp takes four blocks of keys at once, and a lane two keys of each.
struct EightScores {
  int first;
  Pack<double, 2> runs[4];

  int Position(int i) const { return first + i / 2 * kBlockKeys + i % 2; }
  double operator[](int i) const { return runs[i / 2].at[i % 2]; }
};

template <typename Use>
void ForEachEightScores(const double* scores, int length, const Use& use) {
  for (int first = WarpInBlock() * 8 * kWarp + 2 * Lane(); first < length;
       first += 8 * kRowThreads) {
    EightScores eight;
    eight.first = first;
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int position = eight.Position(2 * i);
      eight.runs[i] = position < length ? Load<Pack<double, 2>>(scores + position)
                                        : Pack<double, 2>{-INFINITY, -INFINITY};
    }
    use(eight);
  }
}

inline double FindTop(const double* scores, int length) {
  constexpr int kScoresInLine = 16;
  for (int position = 8 * kRowThreads + kScoresInLine * ThreadIndex(); position < length;
       position += kScoresInLine * kRowThreads) {
    Prefetch(scores + position);
  }
  double top = -DBL_MAX;
  ForEachEightScores(scores, length, [&](const EightScores& eight) {
    LASTBIT_UNROLL
    for (int i = 0; i < 8; ++i) top = Larger(eight[i], top);
  });
  JoinBlock<kRowThreads>(top, [](double& mine, double theirs) { mine = Larger(mine, theirs); });
  return top;
}

// No delta of a row without rules is above this.
inline double LargestScoreError(const Wave& wave, const RowSlot& slot) {
  const Precision& precision = wave.precision;
  const double query = slot.State().largest_query;
  const double key = FloatOf(slot.OfTile().largest_key);
  const double products = 2 * std::fabs(precision.score_scale) * precision.qk_width;
  const auto magnitude = static_cast<float>(products * query * key);
  const auto flushable = static_cast<float>(products * precision.flush_below * (query + key));
  return PlainScoreError(slot.State().rules.WorstAccumulation(0, magnitude, flushable, magnitude),
                         magnitude)
      .total;
}

// As in RowWeights. `kPlain` says that nothing is measured, capped or biased.
template <bool kPlain>
struct Moments {
  static constexpr int kSums = kPlain ? 3 : 5;
  double highest = -DBL_MAX;
  double sums[kSums] = {};

  void Merge(const Moments& other) {
    highest = Larger(highest, other.highest);
    LASTBIT_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] += other.sums[i];
  }
};

template <bool kPlain>
Moments<kPlain> SumExponentials(const Wave& wave, const RowSlot& slot, double top) {
  const int64_t first = slot.FirstPair();
  const int length = slot.Tile().padded;
  // Only a score within delta of the top can have the largest s + delta.
  const double reach = wave.call.ruled ? INFINITY : LargestScoreError(wave, slot);
  const auto too_low = static_cast<float>(-reach);
  Moments<kPlain> moments;
  ForEachEightScores(wave.scores + first, length, [&](const EightScores& eight) {
    double exponentials[8];
    float narrow[8];
    float gaps = 0;
    float squares = 0;
    uint32_t near_top = 0;
    LASTBIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const auto gap = static_cast<float>(eight[i] - top);
      const double any = Exponential(eight[i] - top, Shared<PowersOfTwo>());
      const double value = exponentials[i] = gap >= kLowestExponent ? any : 0;
      narrow[i] = static_cast<float>(value);
      moments.sums[0] += value;
      gaps = std::fma(narrow[i], std::fmax(gap, kLowestExponent), gaps);
      squares = std::fma(narrow[i], narrow[i], squares);
      near_top |= gap < too_low ? 0 : 1U << i;
      if constexpr (!kPlain) {
        if (wave.call.ruled && value > 0)
          moments.sums[3] += value * wave.tilts[first + eight.Position(i)];
        moments.sums[4] += value * eight.Position(i);
      }
    }
    moments.sums[1] += gaps;
    moments.sums[2] += squares;
    LASTBIT_UNROLL
    for (int i = 0; i < 8; i += 2) {
      if (eight.Position(i) >= length) continue;
      const int64_t pair = first + eight.Position(i);
      Store(wave.exponentials + pair, Pack<double, 2>{exponentials[i], exponentials[i + 1]});
      if (wave.tied != nullptr) Store(wave.tied + pair, Pack<float, 2>{narrow[i], narrow[i + 1]});
    }
    for (int i = 0; near_top != 0; near_top &= ~(1U << i)) {
      i = 31 - std::countl_zero(near_top);
      if (eight.Position(i) >= length) continue;
      const int64_t pair = first + eight.Position(i);
      const double delta = ScoreErrorAt(wave, slot.State().rules, pair).total;
      moments.highest = Larger(wave.scores[pair] + delta, moments.highest);
    }
  });
  JoinBlock<kRowThreads>(moments, [](auto& mine, const auto& theirs) { mine.Merge(theirs); });
  return moments;
}

// A thread walks one stretch in one direction, after the stretch before it.
inline double CountRises(const double* scores, int length) {
  struct Counts {
    uint32_t by_block, most_in_stretch, by_stretch;
  };
  auto& counts = Shared<Pack<Counts, 2>>().at;
  if (ThreadIndex() < 2) counts[ThreadIndex()] = {};
  SyncBlock();
  for (int walk = ThreadIndex(); walk / 2 * kStretch < length; walk += kRowThreads) {
    const auto begin = static_cast<int>(walk / 2 * kStretch);
    const auto end = static_cast<int>(Smaller<int64_t>(begin + kStretch, length));
    double in_block = -INFINITY;
    double block_to_beat = -INFINITY;
    double stretch_to_beat = -INFINITY;
    Counts own = {};
    constexpr int kAtOnce = 16;
    for (int first = Larger<int>(begin - kStretch, 0); first < end; first += kAtOnce) {
      double run[kAtOnce];
      LASTBIT_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        run[i] = first + i < end ? scores[walk % 2 == 1 ? length - 1 - first - i : first + i]
                                 : -INFINITY;
      }
      if (first % kBlockKeys == 0) {
        block_to_beat = in_block;
        in_block = -INFINITY;
      }
      LASTBIT_UNROLL
      for (const double score : run) {
        own.by_block += first >= begin && score > block_to_beat ? 1 : 0;
        own.by_stretch += first >= begin && score > stretch_to_beat ? 1 : 0;
        in_block = Larger(score, in_block);
        block_to_beat = Larger(score, block_to_beat);
        stretch_to_beat = Larger(score, stretch_to_beat);
      }
    }
    AtomicAdd(&counts[walk % 2].by_block, own.by_block);
    AtomicMax(&counts[walk % 2].most_in_stretch, own.by_block);
    AtomicAdd(&counts[walk % 2].by_stretch, length > 2 * kStretch ? own.by_stretch : own.by_block);
  }
  SyncBlock();
  double most = 0;
  for (const Counts& own : counts) {
    most = Larger(MostRises(own.by_block, own.most_in_stretch, own.by_stretch), most);
  }
  return most;
}

// A block for each slot.
template <bool kPlain>
void Weigh(const Wave& wave) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.Exists()) return;
  if (ThreadIndex() < PowersOfTwo::kCount)
    Shared<PowersOfTwo>().at[ThreadIndex()] =
        std::exp2(ThreadIndex() * (1.0 / PowersOfTwo::kCount));
  const double* scores = wave.scores + slot.FirstPair();
  const double top = FindTop(scores, slot.Tile().padded);
  const Moments<kPlain> moments = SumExponentials<kPlain>(wave, slot, top);
  const double sum = moments.sums[0];
  RowWeights& weights = slot.State().weights;
  if (ThreadIndex() == 0) {
    weights.top = top;
    weights.highest = moments.highest;
    weights.sum = sum;
    weights.gap = moments.sums[1];
    weights.itself = moments.sums[2];
  }
  if constexpr (!kPlain) {
    const bool measured = wave.method == BudgetMethod::kMeasured;
    const double rises = measured ? CountRises(scores, slot.Tile().length) : 0;
    if (ThreadIndex() == 0) {
      weights.tilt = moments.sums[3];
      weights.position = moments.sums[4];
      weights.rises = rises;
    }
  }
  float spread = INFINITY;
  if (wave.tied != nullptr) {
    const RowTies ties(wave, slot, sum);
    if (!ties.Weigh<CountedSums>(spread)) {
      ties.Restore();
      ties.Weigh<ClassSums>(spread);
    }
  }
  if (ThreadIndex() == 0) weights.spread = spread;
}

LASTBIT_KERNEL(WeighPlain, kRowThreads, 8) { Weigh<true>(wave); }
LASTBIT_KERNEL(WeighAny, kRowThreads, 4) { Weigh<false>(wave); }

// A thread for each slot.
LASTBIT_KERNEL(SetTops, kWarp, 1) {
  const RowSlot slot(wave, BlockIndex() * kWarp + Lane());
  if (!slot.Exists()) return;
  RowState& state = slot.State();
  RowSums& sums = state.sums;
  const RowWeights& weights = state.weights;
  const bool empty = weights.sum == 0;
  if (std::isinf(weights.top) || (!empty && !state.finite_query))
    AtomicMax(&slot.OfTile().unusable, 1);
  const double inverse_sum = empty ? 0 : 1 / weights.sum;
  const double mean_score = empty ? 0 : weights.top + weights.gap * inverse_sum;
  const double lse = weights.top + std::log(weights.sum);
  if (wave.method == BudgetMethod::kMeasured && !empty) {
    const double centre = weights.position * inverse_sum - slot.Tile().first[slot.LaneInTile()];
    const RowOrder order =
        OrderOf(wave.precision, slot.Keys(), sums.sink,
                {lse, inverse_sum, mean_score, centre, weights.rises, weights.spread});
    SetArithmetic(wave, slot, &order);
  }
  if (!empty) state.rules.SetTop(0, wave.precision, weights.highest, lse, sums.sink);
  state.largest_weight = inverse_sum;
  sums.empty = empty;
  sums.key_lse = lse;
  sums.weight_spread = weights.spread;
  sums.mean_tilt = wave.call.ruled ? weights.tilt * inverse_sum : mean_score;
  sums.squared_weights = weights.itself * inverse_sum * inverse_sum;
  sums.top = state.rules.Top(0);
  sums.top_weight = state.rules.TopWeight(0);
}

}  // namespace lastbit::cuda
