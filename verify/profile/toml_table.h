// Strict reading of TOML tables into fields. It keeps toml++ inside one source file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/names.h"

namespace lastbit {

// A parsed document, or a part of one.
struct TomlValue {
  enum class Kind { kTable, kList, kText, kBool, kInteger, kFloat, kOther };

  Kind kind = Kind::kOther;
  std::string key;    // Its name in the table that holds it.
  std::string place;  // "kernel.toml, line 3: contract.units"
  std::string text;
  double number = 0;  // Also for integers and booleans.
  std::vector<TomlValue> members;
};

TomlValue ParseToml(std::string_view text, const std::string& origin);

// Each refuses a value of the wrong type.
void ReadValue(const TomlValue& value, bool& field);
void ReadValue(const TomlValue& value, int& field);
void ReadValue(const TomlValue& value, double& field);
void ReadValue(const TomlValue& value, float& field);
void ReadValue(const TomlValue& value, std::string& field);

// A name may be written as a bare number where it looks like one: lse_base = 2.
std::string Spelling(const TomlValue& value);

template <NamedEnum Enum>
void ReadValue(const TomlValue& value, Enum& field) {
  try {
    field = Parse<Enum>("value", Spelling(value));
  } catch (const InputError& error) {
    Refuse("{}: {}", value.place, error.what());
  }
}

// One value stands for a list of one.
template <typename T>
void ReadValue(const TomlValue& value, std::vector<T>& field) {
  const bool is_list = value.kind == TomlValue::Kind::kList;
  field.assign(is_list ? value.members.size() : 1, T{});
  for (size_t i = 0; i < field.size(); ++i) ReadValue(is_list ? value.members[i] : value, field[i]);
}

// A visitor that reads the keys that a table has, and leaves the other fields as they are.
class TomlReader {
 public:
  explicit TomlReader(const TomlValue& table);

  template <typename T>
  void operator()(std::string_view key, T& field) {
    if (const TomlValue* value = Find(key)) ReadValue(*value, field);
  }

  // Null if absent. Either way, `key` is now a known one.
  const TomlValue* Find(std::string_view key);

  // Refuses any key that was not asked for, with the nearest one that was.
  void Finish() const;

 private:
  const TomlValue& table_;
  std::vector<std::string> known_;
};

}  // namespace lastbit
