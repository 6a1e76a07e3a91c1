// What a recipe changes for calls of some shapes: a profile's [[recipe.override]] tables.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "emulator/attention/call_shape.h"
#include "emulator/attention/recipe.h"

namespace lastbit {

struct TomlValue;

// Both ends are included.
struct ShapeRange {
  int64_t low = INT64_MIN;
  int64_t high = INT64_MAX;

  bool operator==(const ShapeRange&) const = default;
};

struct ShapeCondition {
  ByShapeKey<ShapeRange> ranges;
  int page_multiple = 1;

  bool Holds(const CallShape& shape) const;
  bool operator==(const ShapeCondition&) const = default;
};

struct RecipeOverride {
  ShapeCondition when;
  std::vector<std::string> keys;  // The fields that it sets,
  Recipe values;                  // and their values.

  void ApplyTo(Recipe& recipe) const;
};

// Refuses anything but a list of tables, each with a `when` and fields of a recipe.
std::vector<RecipeOverride> ReadOverrides(const TomlValue& list);

// As its table, with the heading.
std::string OverrideText(const RecipeOverride& change);

}  // namespace lastbit
