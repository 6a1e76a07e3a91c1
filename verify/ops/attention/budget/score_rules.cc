#include "verify/ops/attention/budget/score_rules.h"

namespace lastbit {

RowScores::RowScores(const AttentionProblem& problem, const RowTile& tile, int lane)
    : function_(&problem.score), place_(problem.PlaceOf(tile.rows[lane])), origin_(tile.origin) {
  if (function_->slopes.empty()) return;
  alibi_.slope = function_->slopes[place_.head];
  alibi_.zero = AlibiZero(function_->alibi_origin, problem.visibility,
                          problem.requests[tile.request], place_.token);
}

double RowScores::Evaluate(double scaled, int64_t position, ScoreParts& parts) const {
  const int64_t key = origin_ + position;
  const double bias = function_->bias.At(place_.token, place_.head, key, 0);
  return RuledScore(scaled, function_->softcap, alibi_, key, bias, parts);
}

}  // namespace lastbit
