// A kernel's main loop: one split of the keys, tile by tile, for one tile of rows.
#pragma once

#include "emulator/attention/operands.h"
#include "emulator/attention/row_sum.h"
#include "emulator/attention/softmax_steps.h"
#include "emulator/attention/split_plan.h"

namespace lastbit {

// What stays the same throughout a replay.
struct ReplaySetting {
  const AttentionProblem& problem;
  const Recipe& recipe;
  OperandPlan operands;
  ScoreUnits units;
  MultiplyFunction multiply;
  bool requires_finite = false;  // Refuses NaN or infinity in an operand that a row uses.
  int whole_value_width = 0;     // If the problem has only some of the kernel's columns.
};

// The state at the end of a split. A row that saw no key has a sum of zero.
struct SplitState {
  Lanes max = {};
  Lanes sum = {};
  Array<float> out;                // O, laid out [column][kTileRows]. Empty if no row saw a key.
  Lanes out_factor = AllLanes(1);  // What O was multiplied by, and the sum was not.

  // With Accumulation::kFusedFinish, each row's last tile is kept apart: its O is
  // out * last_factor + last_tile.
  Array<float> last_tile;
  Lanes last_factor = {};

  std::array<bool, kTileRows> has_sink = {};  // The row started from its sink.
};

// `split` is in the positions of `rows`. A row's result does not depend on the other rows: tiles
// outside its span leave it as it is.
// The exception is a row sum on a 13-bit unit in a paired traversal, which they can chop again.
SplitState ReplaySplit(const ReplaySetting& setting, const RowTile& rows,
                       const Array<float>& queries, const Split& split, int threads = 1);

}  // namespace lastbit
