// From a row's scores to its weights, their tie classes and their errors. A block takes one row.
#pragma once

#include "verify/ops/attention/budget/formulas/row_order.h"
#include "verify/ops/attention/cuda/device/scores.cuh"

namespace lastbit::cuda {

// As the oracle's, it gives 0 below -700.
inline double Exponential(double gap) { return gap >= -700 ? std::exp(gap) : 0; }

// A thread takes two keys at a time. `kPlain` says that nothing is measured, capped or biased.
template <bool kPlain>
struct TwoKeys {
  Pack<double, 2> scores;
  Pack<float, 2> magnitudes;
  int64_t pair;

  TwoKeys(const Wave& wave, int64_t first)
      : scores(Load<Pack<double, 2>>(wave.scores + first)),
        magnitudes(Load<Pack<float, 2>>(wave.magnitudes + first)),
        pair(first) {}

  ScoreError Error(const Wave& wave, const KeyRules<1>& rules, int i) const {
    if (!kPlain && wave.call.ruled) return wave.score_errors[pair + i];
    return DotError(wave, rules, pair + i, scores.at[i], magnitudes.at[i]);
  }
  double Tilt(const Wave& wave, int i) const {
    return !kPlain && wave.call.ruled ? wave.tilts[pair + i] : scores.at[i];
  }
};

struct Tops {
  double score = -DBL_MAX;
  double highest = -DBL_MAX;  // Of s + delta.
};

template <bool kPlain>
Tops FindTops(const Wave& wave, const KeyRules<1>& rules, int64_t first, int length) {
  Tops tops;
  for (int position = 2 * ThreadIndex(); position < length; position += 2 * kThreads) {
    const TwoKeys<kPlain> keys(wave, first + position);
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      tops.score = Larger(keys.scores.at[i], tops.score);
      tops.highest = Larger(keys.scores.at[i] + keys.Error(wave, rules, i).total, tops.highest);
    }
  }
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
  for (int position = 2 * ThreadIndex(); position < length; position += 2 * kThreads) {
    const auto scores = Load<Pack<double, 2>>(wave.scores + first + position);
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
  }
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
  for (int position = 0; position < length; position += kAhead * kWarp) {
    float weights[kAhead];
    LASTBIT_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      const int at = position + i * kWarp;
      weights[i] = at < length ? classes.Weight(exponentials[at]) : 0;
    }
    LASTBIT_UNROLL
    for (int i = 0; i < kAhead; ++i) {
      const int at = position + i * kWarp;
      if (at >= length) break;
      const float weight = weights[i];
      int own = classes.Of(weight);
      if (classing > 0) {
        const float divisor =
            classing == 1 ? divisors.OfBlock(weight, i % 2 == 1) : divisors.OfKey(weight);
        own = classes.Of((weight > 0 ? weight : 1) / divisor);
        places[2 * at + classing - 1] = static_cast<uint16_t>(own);
      }
      AddToClass(sums, own, weight);
    }
  }
  float squares = 0;
  for (int i = Lane(); i < classes.Count(); i += kWarp) squares += sums[i] * sums[i];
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
    for (int step = Larger<int>(begin - kStretch, 0); step < end; ++step) {
      const double score = scores[walk % 2 == 1 ? length - 1 - step : step];
      if (step % kBlockKeys == 0) {
        block_to_beat = in_block;
        in_block = -INFINITY;
      }
      own.by_block += step >= begin && score > block_to_beat ? 1 : 0;
      own.by_stretch += step >= begin && score > stretch_to_beat ? 1 : 0;
      in_block = Larger(score, in_block);
      block_to_beat = Larger(score, block_to_beat);
      stretch_to_beat = Larger(score, stretch_to_beat);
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
  for (int position = 2 * ThreadIndex(); position < length; position += 2 * kThreads) {
    const int64_t pair = first + position;
    const TwoKeys<kPlain> keys(wave, pair);
    const auto places =
        has_ties ? Load<Pack<uint32_t, 2>>(wave.tilted + pair) : Pack<uint32_t, 2>{};
    Pack<double, 2> weights;
    Pack<float, 2> narrow, keywise, tied = {}, tilted = {};
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double score = keys.scores.at[i];
      const double exponential = Exponential(score - softmax.top);
      const double weight = weights.at[i] = exponential * softmax.inverse_sum;
      const ScoreError delta = keys.Error(wave, rules, i);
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
      const float heaviest =
          Larger(Larger(table.sums[0][classes.Of(counted)], table.sums[1][places.at[i] & 0xFFFF]),
                 table.sums[2][places.at[i] >> 16]);
      const float product = counted * heaviest;
      tied.at[i] = product >= static_cast<float>(kNegligibleWeight) ? Tf32Above(product) : 0;
      tilted.at[i] = NearestTf32(TimesTiltGap(error.weight, keys.Tilt(wave, i), softmax.mean_tilt));
    }
    Store(wave.weights + pair, weights);
    Store(wave.narrow_weights + pair, narrow);
    Store(wave.keywise + pair, keywise);
    if (!has_ties) continue;
    Store(wave.tied + pair, tied);
    Store(wave.tilted + pair, tilted);
  }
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
