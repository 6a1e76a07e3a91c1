#include "verify/ops/attention/budget/key_trends.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "verify/ops/attention/budget/formulas/key_trends.h"
#include "verify/ops/attention/budget/projector.h"

namespace lastbit {
namespace {

using TrendProjector = Projector<kTrends>;
constexpr int kTrendLanes = TrendProjector::kLanes;

class KeyTrends {
 public:
  KeyTrends(const TileBudget& budget, const TrendProbes& probes);

  void Set(int trend, int lane, TrendBudget& own) const;

 private:
  void AddBlock(int64_t first, int count);
  void Replay(int64_t first, int count);

  const TileBudget& budget_;
  TrendProjector projector_;
  std::optional<ScoreChopper> chopper_;
  PerLane<KeyTrendSums> sums_;
  KeyReplays<kTileRows> replays_;
  PerLane<float> previous_;  // The last weight that is not zero.

  // Of the present block.
  KeyBlock keys_;
  BlockTerms<kTileRows> terms_;
};

KeyTrends::KeyTrends(const TileBudget& budget, const TrendProbes& probes)
    : budget_(budget),
      // The probes are of unit length, so no g exceeds twice the root of the width.
      projector_(budget, [&, unit = ValueUnit(budget.Sums().largest_value)](int trend, int lane,
                                                                            int channel) {
        return probes[trend][TileBudget::Index(lane, channel)] / unit;
      }) {
  const TileOracle& oracle = budget.Oracle();
  projector_.SetValueUnit(ValueUnit(budget.Sums().largest_value));
  if (budget.Types().narrow_scores) chopper_.emplace(oracle, budget.Types());
  previous_.fill(1);
  replays_.rounding.SetFormat(budget.Types().weights);
  replays_.underflow.SetFormat(budget.Types());
  for (int lane = 0; lane < kTileRows; ++lane) {
    const double largest = oracle.LargestWeight(lane);
    if (!oracle.IsEmpty(lane)) replays_.rounding.SetRow(lane, oracle.KeyLse(lane), largest);
    for (int level = 0; level < UnderflowReplay<kTileRows>::kLevels; ++level) {
      replays_.underflow.SetLevel(level, lane, budget.Keys().SubnormalBelow(lane), largest);
    }
  }
  ForEachBlock(0, oracle.Tile().length, [&](int64_t first, int count) { AddBlock(first, count); });
}

void KeyTrends::AddBlock(int64_t first, int count) {
  KeyTotals unused;
  budget_.Keys().Evaluate(first, count, keys_, unused);
  float* weights = keys_.narrow_weights;
  std::fill(weights + static_cast<ptrdiff_t>(count) * kTileRows, weights + kBlockElements, 0.0F);
  alignas(64) float squares[kBlockKeys * kTrendLanes] = {};
  projector_.Project(first, count, squares);
  terms_ = {};
  TileChops chops;
  for (int key = 0; key < count; ++key) {
    if (chopper_) chops = chopper_->Measure(first + key);
    for (int lane = 0; lane < budget_.Sums().size; ++lane) {
      const int at = key * kTileRows + lane;
      const float* own_squares = &squares[key * kTrendLanes + lane];
      const ProjectedKey projected = {
          keys_.At(at),
          {projector_.At(key, lane), projector_.At(key, kTileRows + lane)},
          {own_squares[0], own_squares[kTileRows]}};
      const TileRow row = budget_.Row(lane);
      sums_[lane].AddShifts(row, projected, chops, lane,
                            budget_.Oracle().CapSlope(first + key, lane));
      sums_[lane].AddRoundings(row, projected, at, terms_);
    }
  }
  Vectorized([&] { Replay(first, count); });
}

inline void KeyTrends::Replay(int64_t first, int count) {
  float* weights = keys_.narrow_weights;
  alignas(64) float before[kBlockElements];
  for (int i = 0; i < count * kTileRows; i += kTileRows) {
#pragma omp simd
    for (int lane = 0; lane < kTileRows; ++lane) {
      const float weight = weights[i + lane];
      const float last = before[i + lane] = previous_[lane];
      previous_[lane] = weight > 0 ? weight : last;
    }
  }
  for (int divisor = 0; divisor < kDivisors; ++divisor) {
    alignas(64) float significands[kBlockElements];
    alignas(64) float counted[kBlockElements];
    for (int i = 0; i < count * kTileRows; i += kTileRows) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) {
        replays_.rounding.Divide(divisor, lane, weights[i + lane], before[i + lane],
                                 significands[i + lane], counted[i + lane]);
      }
    }
    for (int phase = 0; phase < kPhases; ++phase) {
      replays_.rounding.AddPhase(divisor, phase, count, significands, counted, terms_.amplitudes);
    }
  }
  for (int trial = 0; trial < replays_.underflow.Trials(); ++trial) {
    replays_.underflow.AddTrial(trial, count, weights, terms_.projected);
  }
  for (int replay = 0; replay < kReplays; ++replay)
    AddWalk(first, count, weights, terms_.projected[replay].data(), replays_.walks[replay]);
  alignas(64) float rest[kBlockElements] = {};
  const auto u = static_cast<float>(budget_.Types().out_format.UnitRoundoff());
  AddSwallowed<kTileRows, OneThread>(weights, rest, terms_.sizes, u, replays_.swallowed);
}

void KeyTrends::Set(int trend, int lane, TrendBudget& own) const {
  const TileRow row = budget_.Row(lane);
  const auto component = [&](int channel) {
    return projector_.Component(trend * kTileRows + lane, channel);
  };
  const double coherent = Coherent(row, component, sums_[lane].shifted[trend]);
  SetKeyTrend(row, sums_[lane], replays_, lane, trend, coherent, own);
}

}  // namespace

std::vector<RowTrendBudgets> KeyTrendBudgets(const TileBudget& budget, const TrendProbes& probes) {
  const auto trends = std::make_unique<KeyTrends>(budget, probes);
  std::vector<RowTrendBudgets> rows(budget.Sums().size);
  for (int lane = 0; lane < budget.Sums().size; ++lane) {
    if (budget.Factors(lane).exact) continue;
    for (int trend = 0; trend < kTrends; ++trend) trends->Set(trend, lane, rows[lane][trend]);
  }
  return rows;
}

}  // namespace lastbit
