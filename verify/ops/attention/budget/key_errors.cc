#include "verify/ops/attention/budget/key_errors.h"

#include <cmath>

#include "verify/ops/attention/budget/row_order.h"

namespace lastbit {

void KeyTotals::Add(const KeyTotals& other) {
  for (int lane = 0; lane < kTileRows; ++lane) {
    weight[lane] += other.weight[lane];
    shift[lane] += other.shift[lane];
    underflow[lane] += other.underflow[lane];
    exponent_error[lane] += other.exponent_error[lane];
    score_error[lane] += other.score_error[lane];
  }
}

template <KeyErrors::Source kSource>
inline ScoreError KeyErrors::DotError(const KeyScores& key, double scaled, int64_t position,
                                      int lane) const {
  double sum = WorstAccumulation(lane, key.magnitudes[lane], key.flushable[lane], scaled);
  if constexpr (kSource == Source::kChops) {
    sum = ChoppedAccumulation(lane, sum, chops_[position * kTileRows + lane]);
  }
  return PlainScoreError(sum, key.magnitudes[lane]);
}

void KeyErrors::TabulateScoreErrors() {
  table_.resize(oracle_.Tile().length * kTileRows);
  ForEachChunk(oracle_, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const KeyScores key = oracle_.ScoresAt(position);
      for (int lane = 0; lane < oracle_.Tile().size; ++lane) {
        if (key.scores[lane] == -INFINITY) continue;
        const ScoreParts& parts = oracle_.PartsAt(position, lane);
        const ScoreError dot = chops_.empty()
                                   ? DotError<Source::kWorstCase>(key, parts.scaled, position, lane)
                                   : DotError<Source::kChops>(key, parts.scaled, position, lane);
        table_[position * kTileRows + lane] = RuledScoreError(dot, parts, precision_);
      }
    }
  });
}

template <KeyErrors::Source kSource>
inline ScoreError KeyErrors::ScoreErrorOf(const KeyScores& key, int64_t position, int lane) const {
  if constexpr (kSource == Source::kTable) return table_[position * kTileRows + lane];
  return DotError<kSource>(key, key.scores[lane], position, lane);
}

// The largest s + delta. An unseen position gives NaN or -inf.
template <KeyErrors::Source kSource>
PerLane<double> KeyErrors::HighestScores() const {
  return LargestOverKeys(oracle_, [&](const KeyScores& at, int64_t position, int lane) {
    return at.scores[lane] + ScoreErrorOf<kSource>(at, position, lane).total;
  });
}

KeyErrors::KeyErrors(const TileOracle& oracle, const Precision& precision,
                     const WeightTies* measured)
    : oracle_(oracle), precision_(precision) {
  const AttentionProblem& problem = oracle.Problem();
  const RowTile& tile = oracle.Tile();
  PerLane<RowOrder> orders;
  if (measured != nullptr) orders = MeasureRowOrders(oracle, *measured, precision);
  if (measured != nullptr && precision.narrow_scores) chops_ = MeasureScoreChops(oracle, precision);
  for (int lane = 0; lane < tile.size; ++lane) {
    arithmetic_[lane] =
        ArithmeticOf(precision, oracle.KeysOf(lane), oracle.NonzeroQueryElements(lane),
                     measured != nullptr ? &orders[lane] : nullptr);
    SetArithmetic(lane, precision, arithmetic_[lane], oracle.LargestQuery(lane),
                  oracle.LargestKey());
  }

  PerLane<double> highest;
  if (!problem.score.IsPlain()) {
    source_ = Source::kTable;
    TabulateScoreErrors();
    highest = HighestScores<Source::kTable>();
  } else if (!chops_.empty()) {
    source_ = Source::kChops;
    highest = HighestScores<Source::kChops>();
  } else {
    highest = HighestScores<Source::kWorstCase>();
  }
  for (int lane = 0; lane < tile.size; ++lane) {
    if (oracle.IsEmpty(lane)) continue;
    SetTop(lane, precision, highest[lane], oracle.KeyLse(lane), oracle.Sink(lane));
  }
}

template <KeyErrors::Source kSource>
inline KeyTotals KeyErrors::FillErrors(int64_t first, int count, KeyBlock& block) const {
  const double truncation = precision_.weight_truncation;
  KeyTotals sums;
  for (int key = 0; key < count; ++key) {
    const KeyScores at = oracle_.ScoresAt(first + key);
    const int base = key * kTileRows;
    double epsilon[kTileRows];
    double shift[kTileRows];
    int64_t large = 0;
#pragma omp simd reduction(| : large)
    for (int lane = 0; lane < kTileRows; ++lane) {
      const double weight = block.weights[base + lane];
      const double accumulation = ScoreErrorOf<kSource>(at, first + key, lane).accumulation;
      const double delta = ScoreErrorOf<kSource>(at, first + key, lane).total;
      const double error = ExponentError(lane, at.scores[lane], delta);
      epsilon[lane] = error;
      shift[lane] = SmallShift(weight, error);
      large |= error > 1 ? 1 : 0;
      sums.exponent_error[lane] += weight * error;
      sums.score_error[lane] += weight * Smaller(accumulation, error);
    }
    for (int lane = 0; large != 0 && lane < kTileRows; ++lane) {
      if (epsilon[lane] <= 1) continue;
      shift[lane] = LargeShift(at.scores[lane], oracle_.KeyLse(lane), epsilon[lane]);
    }
#pragma omp simd
    for (int lane = 0; lane < kTileRows; ++lane) {
      const double weight = block.weights[base + lane];
      const double lost = Underflow(lane, weight, shift[lane], epsilon[lane], truncation);
      sums.weight[lane] += weight;
      sums.shift[lane] += shift[lane];
      sums.underflow[lane] += lost;
      block.Set(base + lane, NarrowKeyError(weight, epsilon[lane], shift[lane], lost));
    }
  }
  return sums;
}

void KeyErrors::AddScaledUnderflows(int64_t first, int count, KeyBlock& block,
                                    KeyTotals& totals) const {
  const AttentionProblem& problem = oracle_.Problem();
  for (int key = 0; key < count; ++key) {
    const int64_t row = KeyRow(problem, oracle_.Tile(), first + key);
    const double scale =
        row == kNoKey ? 0 : std::fabs(problem.values.parts.front().ScaleOfRow(row));
    for (int lane = 0; lane < kTileRows; ++lane) {
      const int i = key * kTileRows + lane;
      KeyError error = block.At(i);
      AddScaledUnderflow(lane, precision_, scale, error, totals.underflow[lane]);
      block.underflow[i] = error.underflow;
    }
  }
}

void KeyErrors::Evaluate(int64_t first, int count, KeyBlock& block, KeyTotals& totals) const {
  oracle_.Weights(first, count, block.weights);
  Vectorized([&] {
    totals.Add(source_ == Source::kTable   ? FillErrors<Source::kTable>(first, count, block)
               : source_ == Source::kChops ? FillErrors<Source::kChops>(first, count, block)
                                           : FillErrors<Source::kWorstCase>(first, count, block));
  });
  if (precision_.ScalesWeights()) AddScaledUnderflows(first, count, block, totals);
}

}  // namespace lastbit
