// The space of recipes that the search covers, as axes along which it can move.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "emulator/attention/recipe.h"
#include "verify/identify/observation.h"

namespace lastbit {

using Change = std::function<void(Recipe&)>;

// The values of one field, or of a few that only make sense together.
struct Axis {
  std::string name;
  std::vector<Change> values;
};

// Axes of which every combination is tried, because one wrong value hides the others' effect.
using Move = std::vector<const Axis*>;

// Moves that the same rows can judge.
struct Stage {
  Focus focus;
  std::vector<Move> moves;
  std::vector<Move> costly_moves;  // For when the others are stuck.
};

const std::vector<Axis>& Axes();
const Axis& AxisNamed(std::string_view name);

// In an order in which each stage's rows depend little on the later stages' fields.
const std::vector<Stage>& Stages();

// Every valid recipe other than `from` that `move` reaches.
std::vector<Recipe> Candidates(const Recipe& from, const Move& move);

}  // namespace lastbit
