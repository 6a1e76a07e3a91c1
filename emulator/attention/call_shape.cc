#include "emulator/attention/call_shape.h"

#include <algorithm>

namespace lastbit {

int64_t LongestRequest(const AttentionProblem& problem) {
  int64_t longest = 0;
  for (const Request& request : problem.requests) longest = std::max(longest, request.length);
  return longest;
}

CallShape CallShapeOf(const AttentionProblem& problem) {
  int64_t queries = 1;
  for (const Request& request : problem.requests) queries = std::max(queries, request.tokens);
  const Visibility& rules = problem.visibility;
  // An edge that can hide nothing is none, and a right edge of 0 is the causal mask.
  const bool causal = queries > 1 && (rules.causal || rules.window_right == 0);
  const bool left =
      rules.window_left != kNoWindow && rules.window_left < LongestRequest(problem) - 1;
  const bool right = !causal && rules.window_right > 0 && rules.window_right < queries - 1;
  const RowPart& keys = problem.keys.parts.front();

  CallShape shape;
  shape[ShapeKey::kTokenScales] = keys.HasScalesFor(ScaleReach::kRow) ? 1 : 0;
  shape[ShapeKey::kWindow] = left || right ? 1 : 0;
  shape[ShapeKey::kCausal] = causal ? 1 : 0;
  shape[ShapeKey::kQueryBits] = problem.query_format.Bits();
  shape[ShapeKey::kCacheBits] = keys.format.Bits();
  shape[ShapeKey::kGroup] = problem.heads / problem.kv_heads;
  shape[ShapeKey::kWidth] = problem.qk_width;
  shape[ShapeKey::kValueWidth] = problem.value_width;
  shape[ShapeKey::kPageSize] = problem.form == CacheForm::kExpanded ? 0 : problem.page_size;
  shape[ShapeKey::kQueries] = queries;
  shape[ShapeKey::kRows] = queries * shape[ShapeKey::kGroup];
  shape[ShapeKey::kWindowLeft] = rules.window_left;
  shape[ShapeKey::kSplits] = problem.num_kv_splits.value_or(0);
  return shape;
}

}  // namespace lastbit
