// Spellings of enumerators. Beside each enum that users can name stands
//   constexpr auto NamesOf(Enum) { return Names("first", "second"); }
// in the order of its enumerators.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace lastbit {

template <typename... Spellings>
constexpr auto Names(Spellings... spellings) {
  return std::array<std::string_view, sizeof...(spellings)>{spellings...};
}

template <typename Enum>
concept NamedEnum = requires(Enum value) {
  NamesOf(value);
};

template <NamedEnum Enum>
constexpr std::string_view Name(Enum value) {
  return NamesOf(value)[static_cast<size_t>(value)];
}

template <NamedEnum Enum>
std::vector<Enum> AllOf() {
  std::vector<Enum> values;
  for (size_t i = 0; i < NamesOf(Enum{}).size(); ++i) values.push_back(static_cast<Enum>(i));
  return values;
}

template <NamedEnum Enum>
std::vector<std::string> AllNames() {
  const auto names = NamesOf(Enum{});
  return {names.begin(), names.end()};
}

// `what` is how the message of a refusal calls the setting.
template <NamedEnum Enum>
Enum Parse(std::string_view what, std::string_view name) {
  for (const Enum value : AllOf<Enum>()) {
    if (Name(value) == name) return value;
  }
  throw InputError(UnknownName(what, name, AllNames<Enum>()));
}

}  // namespace lastbit
