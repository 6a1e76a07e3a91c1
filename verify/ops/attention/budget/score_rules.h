// A problem's cap, ALiBi and bias, as they apply to one row.
#pragma once

#include "emulator/attention/problem.h"
#include "verify/ops/attention/budget/formulas/score_rules.h"

namespace lastbit {

class RowScores {
 public:
  RowScores() = default;
  RowScores(const AttentionProblem& problem, const RowTile& tile, int lane);

  // Returns the score at a position of the tile.
  double Evaluate(double scaled, int64_t position, ScoreParts& parts) const;

 private:
  const ScoreFunction* function_ = nullptr;
  RowPlace place_ = {};
  int64_t origin_ = 0;
  Alibi alibi_;
};

}  // namespace lastbit
