// The factors by which the reference and the budget's sums take each key's value. They are put
// together in shared memory just before they are multiplied.
#pragma once

#include "verify/ops/attention/cuda/device/score_errors.cuh"

namespace lastbit::cuda {

inline float RoundAsPromised(double value, const Format& format, bool truncates) {
  return RoundTo(static_cast<float>(value), format,
                 truncates ? Rounding::kTowardZero : Rounding::kNearestEven, Overflow::kSaturate);
}

// A block works through its chunk in stages of two steps.
inline constexpr int kStepKeys = 16;
inline constexpr int kStageKeys = 2 * kStepKeys;

// Each thread makes the factors of four keys in one row, and they lie in the order of the threads.
// That is [step][row / 8][row % 8][key / 4], the order of the matrix unit's registers.
struct StageFactors {
  Pack<double, 2> exponentials[2][kThreads];
  Pack<float, 2> sizes[4][2][kThreads];  // Those of A, U, Q and the tilt, as TF32.

  void Set(int kind, const Pack<float, 4>& factors) {
    sizes[kind][0][ThreadIndex()] = {factors.at[0], factors.at[1]};
    sizes[kind][1][ThreadIndex()] = {factors.at[2], factors.at[3]};
  }
};

// As KeySums.
template <typename Real>
struct ErrorTotals {
  Real shift;
  Real underflow;
  Real exponent_error;
  Real score_error;

  void Add(Real weight, Real epsilon, Real own_shift, Real own_underflow, Real accumulation) {
    shift += own_shift;
    underflow += own_underflow;
    exponent_error += weight * epsilon;
    score_error += weight * Smaller(accumulation, epsilon);
  }
};

// One thread's part in making the factors of a chunk. It is among a block's first kThreads.
class FactorMaker {
 public:
  // Only one of the chunk's blocks `writes` what is found of its keys.
  FactorMaker(const Wave& wave, const Chunk& chunk, bool writes)
      : wave_(wave),
        slot_(wave, chunk.tile * kTileRows + Row()),
        writes_(writes),
        begin_(chunk.begin),
        end_(Row() < slot_.Tile().size ? EndOf(chunk, slot_.Tile()) : 0),
        first_pair_(slot_.FirstPair()) {
    room_.totals[ThreadIndex()] = {};
    if (end_ == 0) return;
    const RowState& state = slot_.State();
    top_ = static_cast<float>(state.weights.top);
    mean_gap_ = static_cast<float>(state.sums.mean_tilt - state.weights.top);
    inverse_sum_ = static_cast<float>(state.largest_weight);
    rules_.Narrow(0, state.rules);
    // With epsilon at most 1, a subnormal weight loses at most 6 times SubnormalBelow.
    underflows_ = wave.precision.weight_truncation > 0 ||
                  !(16 * state.rules.SubnormalBelow(0) < kNegligibleWeight);
    // A gap that is found from its exponential errs by 2^-22, which would drown a flat row's tilt.
    const bool nearly_flat = mean_gap_ != 0 && std::fabs(mean_gap_) < 0x1p-12F;
    plain_ = !nearly_flat && wave.key_errors == nullptr && !wave.call.ruled &&
             !wave.precision.ScalesWeights() && !state.sums.empty && std::fabs(top_) < FLT_MAX;
  }

  struct Keys {
    Pack<double, 4> exponentials;
    Pack<float, 4> magnitudes;
    Pack<float, 4> tied;
    Pack<float, 4> flushable;
  };

  template <bool kMayFlush>
  Keys Read(int first) const {
    Keys keys = {};
    if (first >= end_) return keys;
    const int64_t pair = first_pair_ + first + FirstKey();
    keys.exponentials = Load<Pack<double, 4>>(wave_.exponentials + pair);
    keys.magnitudes = Load<Pack<float, 4>>(wave_.magnitudes + pair);
    if (wave_.tied != nullptr) keys.tied = Load<Pack<float, 4>>(wave_.tied + pair);
    if (kMayFlush && wave_.flushable != nullptr)
      keys.flushable = Load<Pack<float, 4>>(wave_.flushable + pair);
    return keys;
  }

  // Replaces `keys` by those of the next stage, as soon as it has no more use for them.
  template <bool kMayFlush>
  void Make(int first, Keys& keys, StageFactors& stage) {
    if (end_ == 0) return;
    const int position = first + FirstKey();
    if (first < begin_ || first + kStageKeys > end_) HideOtherChunks(position, keys);
    FourKeys narrow = {keys.magnitudes, keys.flushable};
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i)
      narrow.exponentials[i] = static_cast<float>(keys.exponentials.at[i]);
    stage.exponentials[0][ThreadIndex()] = {keys.exponentials.at[0], keys.exponentials.at[1]};
    stage.exponentials[1][ThreadIndex()] = {keys.exponentials.at[2], keys.exponentials.at[3]};
    stage.Set(kSquares, keys.tied);
    keys = Read<kMayFlush>(first + kStageKeys);
    if (wave_.chunk_sizes[kMagnitudes] == nullptr) {
      if (wave_.rounds_weights) RoundWeights(stage);
      return;
    }
    if (plain_ && (underflows_ ? MakeInFp32<true, true>(narrow, stage)
                   : writes_   ? MakeInFp32<false, true>(narrow, stage)
                               : MakeInFp32<false, false>(narrow, stage)))
      return;
    MakeInFp64(position, stage);
  }

  // Adds up what has been found of each row. It takes one barrier.
  void WriteSums(int chunk) const {
    const ErrorTotals<double>& wide = room_.totals[ThreadIndex()];
    KeySums sums = {wide.shift + small_.shift, wide.underflow + small_.underflow,
                    wide.exponent_error + small_.exponent_error,
                    wide.score_error + small_.score_error};
    for (int distance = 1; distance < 4; distance *= 2)
      AddDoubles(sums, Shuffle(sums, Lane() ^ distance));
    KeySums& of_second_step = room_.of_second_step[Row()];
    if (ThreadIndex() >= 2 * kWarp && Lane() % 4 == 0) of_second_step = sums;
    SyncTeams();
    if (!writes_ || ThreadIndex() >= 2 * kWarp || Lane() % 4 > 0) return;
    AddDoubles(sums, of_second_step);
    wave_.chunk_errors[chunk * kTileRows + Row()] = sums;
  }

 private:
  struct FourKeys {
    Pack<float, 4> magnitudes;
    Pack<float, 4> flushable;
    float exponentials[4] = {};
  };
  struct Room {
    ErrorTotals<double> totals[kThreads];
    KeySums of_second_step[kTileRows];
  };

  static int Row() { return ThreadIndex() / 4 % kTileRows; }
  static int FirstKey() { return ThreadIndex() / (2 * kWarp) * kStepKeys + ThreadIndex() % 4 * 4; }
  static double& ExponentialOf(StageFactors& stage, int i) {
    return stage.exponentials[i / 2][ThreadIndex()].at[i % 2];
  }
  bool Has(int position) const { return position >= begin_ && position < end_; }

  void HideOtherChunks(int position, Keys& keys) const {
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (Has(position + i)) continue;
      keys.exponentials.at[i] = 0;
      keys.magnitudes.at[i] = keys.tied.at[i] = 0;
    }
  }

  void RoundWeights(StageFactors& stage) const {
    const Precision& precision = wave_.precision;
    const double factor = precision.weight_scale * std::exp2(-precision.max_headroom);
    LASTBIT_DO_NOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      double& own = ExponentialOf(stage, i);
      own = RoundAsPromised(own * factor, precision.weights, precision.weight_truncation > 0) /
            factor;
    }
  }

  float Rounded() const { return 1 + wave_.narrow_roundoff; }

  // Does nothing unless every epsilon is at most 1. No term then leaves the range of fp32, or
  // cancels by more than it is worth.
  template <bool kUnderflows, bool kWrites>
  bool MakeInFp32(const FourKeys& keys, StageFactors& stage) {
    const float truncation = wave_.narrow_truncation;
    Pack<float, 4> weights, keywise, tilted;
    ErrorTotals<float> totals = small_;
    bool small = true;
    LASTBIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Gaps under -87 count as -87. Such a key stays negligible, since its epsilon grows more
      // slowly than its score falls.
      const float gap = static_cast<float>(std::numbers::ln2) *
                        RoughLog2(std::fmax(keys.exponentials[i], FLT_MIN));
      const float score = top_ + gap;
      const float weight = keys.exponentials[i] * inverse_sum_;
      const float magnitude = keys.magnitudes.at[i];
      const auto delta = PlainScoreError(
          rules_.WorstAccumulation(0, magnitude, keys.flushable.at[i], score), magnitude);
      const float epsilon = rules_.ExponentError(0, score, delta.total);
      small &= epsilon <= 1;
      const float shift = SmallShift(weight, epsilon);
      // Adding -0 takes no instruction. Negligible weights stay in the sums, and do no harm.
      const float underflow =
          kUnderflows ? rules_.Underflow(0, weight, shift, epsilon, truncation) : -0.0F;
      if (kWrites) totals.Add(weight, epsilon, shift, underflow, delta.accumulation);
      weights.at[i] = Tf32Above(weight);
      keywise.at[i] = Tf32Above(KeywiseError(Rounded(), shift, underflow));
      tilted.at[i] = NearestTf32(TimesTiltGap(weight, gap, mean_gap_));
    }
    if (!small) return false;
    small_ = totals;
    stage.Set(kMagnitudes, weights);
    stage.Set(kKeywise, keywise);
    stage.Set(kTilts, tilted);
    return true;
  }

  void MakeInFp64(int position, StageFactors& stage) const {
    const Precision& precision = wave_.precision;
    const RowState& state = slot_.State();
    const KeyRules<1>& rules = state.rules;
    ErrorTotals<double>& totals = room_.totals[ThreadIndex()];
    LASTBIT_DO_NOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto factor = [&](int k) -> float& {
        return stage.sizes[k][i / 2][ThreadIndex()].at[i % 2];
      };
      factor(kMagnitudes) = factor(kKeywise) = factor(kTilts) = 0;
      if (!Has(position + i)) continue;
      const int64_t pair = first_pair_ + position + i;
      const double score = wave_.scores[pair];
      const double weight = ExponentialOf(stage, i) * state.largest_weight;
      const ScoreError delta = ScoreErrorAt(wave_, rules, pair);
      const double epsilon = rules.ExponentError(0, score, delta.total);
      const double shift = epsilon <= 1 ? SmallShift(weight, epsilon)
                                        : LargeShift(score, state.sums.key_lse, epsilon);
      const double underflow =
          rules.Underflow(0, weight, shift, epsilon, precision.weight_truncation);
      totals.Add(weight, epsilon, shift, underflow, delta.accumulation);
      KeyError error = NarrowKeyError(weight, epsilon, shift, underflow);
      if (precision.ScalesWeights()) {
        const Part& part = wave_.call.values.parts[0];
        const Cursor value = CursorAt(part, slot_.Tile().first_position + position + i);
        rules.AddScaledUnderflow(0, precision, std::fabs(ScaleOf(part, value, 0)), error,
                                 totals.underflow);
      }
      if (writes_ && wave_.key_errors != nullptr) wave_.key_errors[pair] = error;
      factor(kMagnitudes) = Tf32Above(error.weight);
      factor(kKeywise) =
          Tf32Above(Smaller(KeywiseError(Rounded(), error.shift, error.underflow), INFINITY));
      factor(kTilts) =
          NearestTf32(TimesTiltGap(error.weight, TiltAt(wave_, pair), state.sums.mean_tilt));
    }
  }

  const Wave& wave_;
  RowSlot slot_;
  bool writes_;
  int begin_;
  int end_;  // 0 if the tile has no such row.
  int64_t first_pair_;
  float top_ = 0;
  float mean_gap_ = 0;
  float inverse_sum_ = 0;
  KeyRules<1, float> rules_;
  bool underflows_ = false;  // A weight that is not negligible may lose more than its rounding.
  bool plain_ = false;
  ErrorTotals<float> small_ = {};
  Room& room_ = Shared<Room>();
};

}  // namespace lastbit::cuda
