#include "verify/profile/recipe_override.h"

#include <algorithm>

#include "verify/profile/clauses.h"
#include "verify/profile/toml_table.h"

namespace lastbit {
namespace {

void ReadRange(TomlReader& reader, ShapeKey key, ShapeRange& range) {
  const std::string name(Name(key));
  if (IsFlag(key)) {
    const TomlValue* value = reader.Find(name);
    if (value == nullptr) return;
    bool flag = false;
    ReadValue(*value, flag);
    range.low = range.high = flag ? 1 : 0;
    return;
  }
  for (const std::string_view prefix : {"", "min_", "max_"}) {
    const TomlValue* value = reader.Find(std::string(prefix) + name);
    if (value == nullptr) continue;
    int number = 0;
    ReadValue(*value, number);
    if (prefix != "max_") range.low = std::max<int64_t>(range.low, number);
    if (prefix != "min_") range.high = std::min<int64_t>(range.high, number);
    if (range.low > range.high) Refuse("{} leaves no '{}' that fits", value->place, name);
  }
}

ShapeCondition ReadCondition(const TomlValue& table) {
  ShapeCondition condition;
  TomlReader reader(table);
  for (const ShapeKey key : AllOf<ShapeKey>()) ReadRange(reader, key, condition.ranges[key]);
  reader("page_multiple", condition.page_multiple);
  reader.Finish();
  if (condition.page_multiple < 1) Refuse("{}: 'page_multiple' must be at least 1", table.place);
  return condition;
}

std::string ConditionText(const ShapeCondition& condition) {
  std::vector<std::string> tests;
  for (const ShapeKey key : AllOf<ShapeKey>()) {
    const auto [low, high] = condition.ranges[key];
    if (condition.ranges[key] == ShapeRange()) continue;
    if (IsFlag(key)) {
      tests.push_back(Text("{} = {}", Name(key), low > 0));
    } else if (low == high) {
      tests.push_back(Text("{} = {}", Name(key), low));
    } else {
      if (low != INT64_MIN) tests.push_back(Text("min_{} = {}", Name(key), low));
      if (high != INT64_MAX) tests.push_back(Text("max_{} = {}", Name(key), high));
    }
  }
  if (condition.page_multiple > 1) {
    tests.push_back(Text("page_multiple = {}", condition.page_multiple));
  }
  return "{ " + Join(tests, ", ") + " }";
}

}  // namespace

bool ShapeCondition::Holds(const CallShape& shape) const {
  return shape[ShapeKey::kPageSize] % page_multiple == 0 &&
         std::ranges::all_of(AllOf<ShapeKey>(), [&](ShapeKey key) {
           return shape[key] >= ranges[key].low && shape[key] <= ranges[key].high;
         });
}

void RecipeOverride::ApplyTo(Recipe& recipe) const {
  std::vector<const void*> sources;  // Both visits meet the fields in the same order.
  ForEachField(values, [&](std::string_view, const auto& field) { sources.push_back(&field); });
  auto source = sources.begin();
  ForEachField(recipe, [&]<typename T>(std::string_view key, T& field) {
    if (std::ranges::count(keys, key) > 0) field = *static_cast<const T*>(*source);
    ++source;
  });
}

std::vector<RecipeOverride> ReadOverrides(const TomlValue& list) {
  if (list.kind != TomlValue::Kind::kList) {
    Refuse("{} must be a list of tables: write [[recipe.override]]", list.place);
  }
  std::vector<RecipeOverride> overrides;
  for (const TomlValue& table : list.members) {
    RecipeOverride& change = overrides.emplace_back();
    TomlReader reader(table);
    const TomlValue* when = reader.Find("when");
    ForEachField(change.values, reader);
    reader.Finish();
    if (when == nullptr) Refuse("{} needs a 'when', such as {{ max_width = 64 }}", table.place);
    change.when = ReadCondition(*when);
    for (const TomlValue& member : table.members) {
      if (&member != when) change.keys.push_back(member.key);
    }
  }
  return overrides;
}

std::string OverrideText(const RecipeOverride& change) {
  std::string text = Text("[[recipe.override]]\nwhen = {}\n", ConditionText(change.when));
  ForEachField(change.values, [&](std::string_view key, const auto& field) {
    if (std::ranges::count(change.keys, key) > 0) text += Text("{} = {}\n", key, TomlOf(field));
  });
  return text;
}

}  // namespace lastbit
