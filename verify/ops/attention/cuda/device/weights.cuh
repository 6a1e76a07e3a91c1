// From a row's scores to its weights, their tie classes and their errors. A block takes one row.
#pragma once

#include "verify/ops/attention/budget/formulas/row_order.h"
#include "verify/ops/attention/cuda/device/scores.cuh"

namespace lastbit::cuda {

// 1 / n!, in constant memory, where an FMA can read them at no cost.
inline constexpr int kSeriesTerms = 14;  // (ln 2 / 2)^14 / 14! < 2^-57.
LASTBIT_CONSTANT double exp_series[kSeriesTerms] = {1,
                                                    1,
                                                    1 / 2.0,
                                                    1 / 6.0,
                                                    1 / 24.0,
                                                    1 / 120.0,
                                                    1 / 720.0,
                                                    1 / 5040.0,
                                                    1 / 40320.0,
                                                    1 / 362880.0,
                                                    1 / 3628800.0,
                                                    1 / 39916800.0,
                                                    1 / 479001600.0,
                                                    1 / 6227020800.0};

// As ExpInPlace. It takes a third of the instructions of CUDA's own.
inline double Exponential(double x) {
  constexpr double kLn2Low = 0x1.abc9e3b39803fp-56;  // ln 2 less its nearest double.
  constexpr double kRounder = 0x1.8p52 + 1023;       // Leaves n + 1023 in a sum's low bits.
  const double shifted = std::fma(x, std::numbers::log2e, kRounder);
  const double n = shifted - kRounder;
  const double rest = std::fma(n, -kLn2Low, std::fma(n, -std::numbers::ln2, x));
  double series = exp_series[kSeriesTerms - 1];
  LASTBIT_UNROLL
  for (int power = kSeriesTerms - 2; power >= 0; --power)
    series = std::fma(series, rest, exp_series[power]);
  const double value = series * std::bit_cast<double>(std::bit_cast<uint64_t>(shifted) << 52);
  return x >= -700 ? value : 0;
}

// A thread takes two keys at a time, and reads the next two before it works on these.
template <typename Read, typename Use>
void ForEachTwoKeys(int length, const Read& read, const Use& use) {
  int position = 2 * ThreadIndex();
  if (position >= length) return;
  for (auto next = read(position); position < length; position += 2 * kThreads) {
    const auto keys = next;
    if (position + 2 * kThreads < length) next = read(position + 2 * kThreads);
    use(keys, position);
  }
}

// `kPlain` says that nothing is measured, capped or biased.
template <bool kPlain>
struct TwoKeys {
  Pack<double, 2> scores;
  Pack<float, 2> magnitudes;
  Pack<float, 2> flushable = {};
  Pack<uint32_t, 2> classes = {};

  TwoKeys(const Wave& wave, int64_t pair, bool has_classes)
      : scores(Load<Pack<double, 2>>(wave.scores + pair)),
        magnitudes(Load<Pack<float, 2>>(wave.magnitudes + pair)) {
    if (wave.flushable != nullptr) flushable = Load<Pack<float, 2>>(wave.flushable + pair);
    if (has_classes) classes = Load<Pack<uint32_t, 2>>(wave.tilted + pair);
  }

  ScoreError Error(const Wave& wave, const KeyRules<1>& rules, int64_t pair, int i) const {
    if (!kPlain && wave.call.ruled) return wave.score_errors[pair + i];
    return DotError(rules, scores.at[i], magnitudes.at[i], flushable.at[i],
                    kPlain ? nullptr : wave.chop_reaches, pair + i);
  }
  double Tilt(const Wave& wave, int64_t pair, int i) const {
    return !kPlain && wave.call.ruled ? wave.tilts[pair + i] : scores.at[i];
  }
};

struct Tops {
  double score = -DBL_MAX;
  double highest = -DBL_MAX;  // Of s + delta.
};

template <bool kPlain>
Tops FindTops(const Wave& wave, const KeyRules<1>& rules, int64_t first, int length) {
  constexpr int kFloatsInLine = 32;
  for (int position = kFloatsInLine * ThreadIndex(); position < length;
       position += kFloatsInLine * kThreads) {
    Prefetch(wave.scores + first + position);
    Prefetch(wave.scores + first + position + kFloatsInLine / 2);
    Prefetch(wave.magnitudes + first + position);
  }
  Tops tops;
  const auto read = [&](int position) { return TwoKeys<kPlain>(wave, first + position, false); };
  ForEachTwoKeys(length, read, [&](const TwoKeys<kPlain>& keys, int position) {
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double delta = keys.Error(wave, rules, first + position, i).total;
      tops.score = Larger(keys.scores.at[i], tops.score);
      tops.highest = Larger(keys.scores.at[i] + delta, tops.highest);
    }
  });
  JoinBlock<kThreads>(tops, [](Tops& mine, const Tops& theirs) {
    mine = {Larger(mine.score, theirs.score), Larger(mine.highest, theirs.highest)};
  });
  return tops;
}

// Sums of e^(s - the top score), times each of these.
struct Moments {
  double one = 0;
  double gap = 0;
  double itself = 0;
  double tilt = 0;
  double position = 0;
};

// Until the errors are written, `tied` holds the exponentials and `tilted` two of the classes.
template <bool kPlain>
Moments SumExponentials(const Wave& wave, int64_t first, int length, double top) {
  Moments sums;
  const auto read = [&](int position) {
    return Load<Pack<double, 2>>(wave.scores + first + position);
  };
  ForEachTwoKeys(length, read, [&](const Pack<double, 2>& scores, int position) {
    Pack<float, 2> narrow;
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double value = Exponential(scores.at[i] - top);
      narrow.at[i] = static_cast<float>(value);
      sums.one += value;
      sums.gap += value * Larger(scores.at[i] - top, -DBL_MAX);
      sums.itself += value * value;
      if (kPlain) continue;
      if (wave.call.ruled) sums.tilt += value * wave.tilts[first + position + i];
      sums.position += value * (position + i);
    }
    if (wave.tied != nullptr) Store(wave.tied + first + position, narrow);
  });
  BlockSum<kThreads>(sums);
  return sums;
}

struct ClassWeights {
  float sums[kClassings][kMostTieClasses];
  float spreads[kClassings];
};

class Classes {
 public:
  Classes(const Wave& wave, const WaveTile& tile, double inverse_sum)
      : format_(wave.precision.weights),
        count_(ClassCount(tile.length, format_)),
        inverse_sum_(static_cast<float>(inverse_sum)) {}

  int Count() const { return count_; }
  float Weight(float exponential) const {
    const float weight = exponential * inverse_sum_;
    return weight >= static_cast<float>(kNegligibleWeight) ? weight : 0;
  }
  int Of(float value) const { return TieClass(value, format_) & (count_ - 1); }

 private:
  const Format& format_;
  int count_;
  float inverse_sum_;
};

// What a warp's keys are divided by, as it walks along the row.
class Divisors {
 public:
  // By the best weight of the last significant block.
  float OfBlock(float weight, bool ends_block) {
    const float divisor = before_;
    in_block_ = Larger(weight, in_block_);
    if (!ends_block) return divisor;
    const float own = FloatOf(WarpMax(BitsOf(in_block_)));
    best_ = Larger(own, best_);
    if (own > static_cast<float>(kInsignificant) * best_) before_ = own;
    in_block_ = 0;
    return divisor;
  }

  // By the last weight that is not negligible.
  float OfKey(float weight) {
    const uint32_t counted = Ballot(weight > 0);
    const uint32_t earlier = counted & ((1U << Lane()) - 1);
    const float previous = Shuffle(weight, 31 - std::countl_zero(earlier | 1));
    const float last = Shuffle(weight, 31 - std::countl_zero(counted | 1));
    const float divisor = earlier != 0 ? previous : before_;
    if (counted != 0) before_ = last;
    return divisor;
  }

 private:
  float before_ = 1;
  float in_block_ = 0;
  float best_ = 0;
};

// One warp sums the weights by one classing.
inline void SumClasses(const Wave& wave, const Classes& classes, int classing, int64_t first,
                       int length, ClassWeights& table) {
  float* sums = table.sums[classing];
  for (int i = 4 * Lane(); i < classes.Count(); i += 4 * kWarp) Store(sums + i, Pack<float, 4>{});
  SyncWarp();
  const float* exponentials = wave.tied + first + Lane();
  auto* places = reinterpret_cast<uint16_t*>(wave.tilted + first + Lane());
  Divisors divisors;
  constexpr int kAhead = 8;
  float next[kAhead];
  const auto read = [&](int position) {
    LASTBIT_UNROLL
    for (int i = 0; i < kAhead; ++i)
      next[i] = position + i * kWarp < length ? exponentials[position + i * kWarp] : 0;
  };
  read(0);
  for (int position = 0; position < length; position += kAhead * kWarp) {
    float weights[kAhead];
    float quotients[kAhead];
    LASTBIT_UNROLL
    for (int i = 0; i < kAhead; ++i) quotients[i] = weights[i] = classes.Weight(next[i]);
    read(position + kAhead * kWarp);
    if (classing == 1) {
      LASTBIT_UNROLL
      for (int i = 0; i < kAhead; ++i)
        quotients[i] = RoughQuotient(weights[i], divisors.OfBlock(weights[i], i % 2 == 1));
    } else if (classing == 2) {
      LASTBIT_UNROLL
      for (int i = 0; i < kAhead; ++i)
        quotients[i] = RoughQuotient(weights[i], divisors.OfKey(weights[i]));
    }
    LASTBIT_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      const int at = position + i * kWarp;
      if (at >= length) break;
      const int own = classes.Of(quotients[i]);
      if (classing > 0) places[2 * at + classing - 1] = static_cast<uint16_t>(own);
      AddToClass(sums, own, weights[i]);
    }
  }
  float squares = 0;
  for (int i = 4 * Lane(); i < classes.Count(); i += 4 * kWarp) {
    const auto four = *reinterpret_cast<const Pack<float, 4>*>(sums + i);
    for (const float sum : four.at) squares += sum * sum;
  }
  squares = WarpSum(squares);
  if (Lane() == 0) table.spreads[classing] = std::sqrt(squares);
}

// A thread walks one stretch in one direction, after the stretch before it.
inline double CountRises(const double* scores, int length) {
  struct Counts {
    uint32_t by_block, most_in_stretch, by_stretch;
  };
  auto& counts = Shared<Pack<Counts, 2>>().at;
  if (ThreadIndex() < 2) counts[ThreadIndex()] = {};
  SyncBlock();
  for (int walk = ThreadIndex(); walk / 2 * kStretch < length; walk += kThreads) {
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

struct Softmax {
  double top;
  double inverse_sum;
  double lse;
  double mean_tilt;
};

// Writes each key's weight, and the factors by which the budget's sums take its value.
template <bool kPlain>
KeySums WriteKeyErrors(const Wave& wave, const RowSlot& slot, const KeyRules<1>& rules,
                       const Softmax& softmax, const Classes& classes, const ClassWeights& table) {
  const Precision& precision = wave.precision;
  const auto rounded = static_cast<float>(1 + precision.weight_roundoff);
  const bool has_ties = wave.tied != nullptr;
  const int64_t first = slot.FirstPair();
  const int length = slot.Tile().padded;
  KeySums totals;
  const auto read = [&](int position) { return TwoKeys<kPlain>(wave, first + position, has_ties); };
  ForEachTwoKeys(length, read, [&](const TwoKeys<kPlain>& keys, int position) {
    const int64_t pair = first + position;
    Pack<double, 2> weights;
    Pack<float, 2> narrow, keywise, tied = {}, tilted = {};
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double score = keys.scores.at[i];
      const double exponential = Exponential(score - softmax.top);
      const double weight = weights.at[i] = exponential * softmax.inverse_sum;
      const ScoreError delta = keys.Error(wave, rules, pair, i);
      const double epsilon = rules.ExponentError(0, score, delta.total);
      const double shift =
          epsilon <= 1 ? SmallShift(weight, epsilon) : LargeShift(score, softmax.lse, epsilon);
      const double underflow =
          rules.Underflow(0, weight, shift, epsilon, precision.weight_truncation);
      totals.shift += shift;
      totals.underflow += underflow;
      totals.exponent_error += weight * epsilon;
      totals.score_error += weight * Smaller(delta.accumulation, epsilon);
      KeyError error = NarrowKeyError(weight, epsilon, shift, underflow);
      if (!kPlain && precision.ScalesWeights()) {
        const Part& part = wave.call.values.parts[0];
        const Cursor value = CursorAt(part, slot.Tile().first_position + position + i);
        rules.AddScaledUnderflow(0, precision, std::fabs(ScaleOf(part, value, 0)), error,
                                 totals.underflow);
      }
      if (!kPlain && wave.key_errors != nullptr) wave.key_errors[pair + i] = error;
      narrow.at[i] = Tf32Above(error.weight);
      const float own = KeywiseError(rounded, error.shift, error.underflow);
      keywise.at[i] = Tf32Above(Smaller(own, INFINITY));
      if (!has_ties) continue;
      const float counted = classes.Weight(static_cast<float>(exponential));
      const float heaviest = Larger(
          Larger(table.sums[0][classes.Of(counted)], table.sums[1][keys.classes.at[i] & 0xFFFF]),
          table.sums[2][keys.classes.at[i] >> 16]);
      const float product = counted * heaviest;
      tied.at[i] = product >= static_cast<float>(kNegligibleWeight) ? Tf32Above(product) : 0;
      tilted.at[i] =
          NearestTf32(TimesTiltGap(error.weight, keys.Tilt(wave, pair, i), softmax.mean_tilt));
    }
    Store(wave.weights + pair, weights);
    Store(wave.narrow_weights + pair, narrow);
    Store(wave.keywise + pair, keywise);
    if (!has_ties) return;
    Store(wave.tied + pair, tied);
    Store(wave.tilted + pair, tilted);
  });
  BlockSum<kThreads>(totals);
  return totals;
}

template <bool kPlain>
void Weigh(const Wave& wave) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.Exists()) return;
  RowState& state = slot.State();
  const WaveTile& tile = slot.Tile();
  const int64_t first = slot.FirstPair();
  KeyRules<1> rules = state.rules;
  const Tops tops = FindTops<kPlain>(wave, rules, first, tile.padded);
  const Moments sums = SumExponentials<kPlain>(wave, first, tile.padded, tops.score);
  const bool empty = sums.one == 0;
  const double inverse_sum = empty ? 0 : 1 / sums.one;
  const double mean_score = empty ? 0 : tops.score + sums.gap * inverse_sum;
  const Softmax softmax = {tops.score, inverse_sum, tops.score + std::log(sums.one),
                           !kPlain && wave.call.ruled ? sums.tilt * inverse_sum : mean_score};

  const Classes classes(wave, tile, inverse_sum);
  auto& table = Shared<ClassWeights>();
  double spread = INFINITY;
  if (wave.tied != nullptr) {
    if (WarpInBlock() < kClassings)
      SumClasses(wave, classes, WarpInBlock(), first, tile.padded, table);
    SyncBlock();
    spread = Larger(Larger(table.spreads[0], table.spreads[1]), table.spreads[2]);
  }
  if (!kPlain && wave.method == BudgetMethod::kMeasured && !empty) {
    const double rises = CountRises(wave.scores + first, tile.length);
    if (ThreadIndex() == 0) {
      const double centre = sums.position * inverse_sum - tile.first[slot.LaneInTile()];
      const RowOrder order = OrderOf(wave.precision, slot.Keys(), state.sums.sink,
                                     {softmax.lse, inverse_sum, mean_score, centre, rises, spread});
      SetArithmetic(wave, slot, &order);
    }
    SyncBlock();
    rules = state.rules;
  }
  if (!empty) rules.SetTop(0, wave.precision, tops.highest, softmax.lse, state.sums.sink);
  if (ThreadIndex() == 0) {
    if (std::isinf(tops.score) || (!empty && !state.finite_query))
      AtomicMax(&slot.OfTile().unusable, 1);
    state.largest_weight = inverse_sum;
    state.sums.empty = empty;
    state.sums.key_lse = softmax.lse;
    state.sums.weight_spread = spread;
    state.sums.mean_tilt = softmax.mean_tilt;
    state.sums.squared_weights = sums.itself * inverse_sum * inverse_sum;
  }
  const KeySums totals = WriteKeyErrors<kPlain>(wave, slot, rules, softmax, classes, table);
  if (ThreadIndex() > 0) return;
  state.rules = rules;
  state.sums.top = rules.Top(0);
  state.sums.top_weight = rules.TopWeight(0);
  state.sums.totals = totals;
}

LASTBIT_KERNEL(WeighPlain, kThreads, 5) { Weigh<true>(wave); }
LASTBIT_KERNEL(WeighAny, kThreads, 3) { Weigh<false>(wave); }

}  // namespace lastbit::cuda
