// The emulator: what a kernel that follows a recipe returns, bit for bit.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "emulator/attention/online_softmax.h"
#include "emulator/attention/problem.h"
#include "emulator/attention/recipe.h"
#include "support/parallel.h"

namespace lastbit {

AttentionOutputs Replay(const AttentionProblem& problem, const Recipe& recipe,
                        const Execution& execution);

// The same, but it refuses NaN or infinity in an operand that a row uses.
AttentionOutputs ReplayFinite(const AttentionProblem& problem, const Recipe& recipe,
                              const Execution& execution);

// The same bits, with every matrix product from the slow model of its unit.
AttentionOutputs ReplaySlowly(const AttentionProblem& problem, const Recipe& recipe,
                              const Execution& execution);

// Calls `replay_tile(tile, threads)` for every tile of rows, and puts the results in place.
AttentionOutputs GatherTiles(
    const AttentionProblem& problem, const Execution& execution,
    const std::function<AttentionOutputs(const RowTile&, int)>& replay_tile);

// In a row without keys, copies into `replay` those of the kernel's words that the recipe leaves
// open: the sign of a zero, and perhaps NaN.
void MatchEmptyRow(const Recipe& recipe, std::span<const float> kernel, std::span<float> replay);

bool SeesAnyKey(const AttentionProblem& problem, const RowTile& tile, int lane);

// Replays single tiles of rows. `problem` and `recipe` must outlive it.
class Replayer {
 public:
  Replayer(const AttentionProblem& problem, const Recipe& recipe,
           MultiplyFunction multiply = MultiplyTile);

  void RequireFinite() {
    for (ReplaySetting& setting : settings_) setting.requires_finite = true;
  }

  // Says that the problem has only some of the `width` columns, which keep their lanes.
  void SetWholeValueWidth(int width) {
    for (ReplaySetting& setting : settings_) setting.whole_value_width = width;
  }

  // The outputs of the tile's rows, in its order.
  AttentionOutputs Run(const RowTile& tile, int threads) const;

  std::vector<Split> SplitsOf(const RowTile& tile) const { return planner_.For(tile); }

 private:
  std::shared_ptr<const AttentionProblem> formed_;  // If the recipe changes the queries or lists.
  std::vector<ReplaySetting> settings_;             // One for each KV head.
  SplitPlanner planner_;
};

}  // namespace lastbit
