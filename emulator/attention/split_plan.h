// Which keys each split of a request takes.
#pragma once

#include <cstdint>
#include <vector>

#include "emulator/attention/costed_plan.h"
#include "emulator/attention/problem.h"
#include "emulator/attention/recipe.h"

namespace lastbit {

// Tiles start at begin, begin + stride and so on, and stop short at `end`.
struct Split {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t stride = 0;
  int64_t restart = INT64_MAX;  // They also stop short here, and begin anew.
  bool is_first = false;  // Of the splits of some rows. Only SplitPlanner::For sets these two.

  bool operator==(const Split&) const = default;
};

// For each request, at least one split: those that the case records, or else the recipe's plan.
// Where a request's rows differ in that, these are its first row's.
std::vector<std::vector<Split>> PlanSplits(const AttentionProblem& problem, const Recipe& recipe);

// The splits of each tile of rows, which may depend on the keys that its block of rows sees.
// `problem` and `recipe` must outlive it.
class SplitPlanner {
 public:
  SplitPlanner(const AttentionProblem& problem, const Recipe& recipe);

  // Where the merge depends on their number, that includes those which get no keys.
  std::vector<Split> For(const RowTile& tile) const;

 private:
  int64_t RowInRequest(const RowTile& tile) const;  // Of its first, among those of a KV head.
  KeyRange KeysOfBlock(const RowTile& tile) const;

  const AttentionProblem& problem_;
  const Recipe& recipe_;
  std::vector<std::vector<Split>> splits_;  // By request,
  std::vector<int64_t> counts_;             // as is the number that the kernel launches.
  std::optional<CostedPlan> costed_;
};

// The split in the positions of `tile`, less the pairs of tiles before the first key that a row
// sees. It may still begin before position 0.
Split WithinTile(Split split, const RowTile& tile);

// A sentence, if the case asks for a number of splits and that has no effect.
std::optional<std::string> IgnoredSplitCount(const AttentionProblem& problem, const Recipe& recipe);

}  // namespace lastbit
