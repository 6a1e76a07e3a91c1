// A row's rules: what they do to its scores, and how far each score can err.
#pragma once

#include "verify/ops/attention/cuda/device/rows.cuh"

namespace lastbit::cuda {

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
