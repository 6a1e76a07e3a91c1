#include "verify/profile/toml_table.h"

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include <algorithm>
#include <climits>
#include <cmath>

namespace lastbit {
namespace {

using Kind = TomlValue::Kind;

// Dotted keys nest without the parser's own limit, and are freed by recursion.
constexpr size_t kLargestDocument = size_t{1} << 20;
constexpr ptrdiff_t kMostDotsInLine = 256;

// Every value keeps a copy of its path.
constexpr size_t kLongestPath = 100;

TomlValue Convert(const toml::node& node, const std::string& origin, const std::string& path) {
  TomlValue value;
  value.place = Text("{}, line {}: {}", origin, node.source().begin.line, path);
  if (const toml::table* table = node.as_table()) {
    value.kind = Kind::kTable;
    for (const auto& [key, member] : *table) {
      const std::string name(key.str());
      const std::string inner = path.empty() ? name : Text("{}.{}", path, name);
      value.members.push_back(Convert(member, origin, inner.substr(0, kLongestPath)));
      value.members.back().key = name;
    }
  } else if (const toml::array* list = node.as_array()) {
    value.kind = Kind::kList;
    for (const toml::node& member : *list) value.members.push_back(Convert(member, origin, path));
  } else if (node.is_string()) {
    value.kind = Kind::kText;
    value.text = node.as_string()->get();
  } else if (node.is_boolean()) {
    value.kind = Kind::kBool;
    value.number = node.as_boolean()->get() ? 1 : 0;
  } else if (node.is_integer()) {
    value.kind = Kind::kInteger;
    value.number = static_cast<double>(node.as_integer()->get());
  } else if (node.is_floating_point()) {
    value.kind = Kind::kFloat;
    value.number = node.as_floating_point()->get();
  }
  return value;
}

void Expect(bool holds, const TomlValue& value, std::string_view what) {
  if (!holds) Refuse("{} must be {}", value.place, what);
}

bool IsNumber(const TomlValue& value) {
  return value.kind == Kind::kInteger || value.kind == Kind::kFloat;
}

}  // namespace

TomlValue ParseToml(std::string_view text, const std::string& origin) {
  if (text.size() > kLargestDocument) Refuse("{} is over 1 MiB", origin);
  if (text.find('\0') != std::string_view::npos) Refuse("{} is not UTF-8 text", origin);
  ptrdiff_t dots = 0;
  for (const char letter : text) {
    dots = letter == '\n' ? 0 : dots + (letter == '.' ? 1 : 0);
    if (dots > kMostDotsInLine) Refuse("{} has a line with over {} dots", origin, kMostDotsInLine);
  }
  try {
    return Convert(toml::parse(text), origin, "");
  } catch (const toml::parse_error& error) {
    Refuse("{}, line {}: not valid TOML: {}", origin, error.source().begin.line,
           error.description());
  }
}

void ReadValue(const TomlValue& value, bool& field) {
  Expect(value.kind == Kind::kBool, value, "true or false");
  field = value.number != 0;
}

void ReadValue(const TomlValue& value, int& field) {
  Expect(value.kind == Kind::kInteger && std::fabs(value.number) <= INT_MAX, value,
         "a whole number of at most 32 bits");
  field = static_cast<int>(value.number);
}

void ReadValue(const TomlValue& value, double& field) {
  Expect(IsNumber(value), value, "a number");
  field = value.number;
}

void ReadValue(const TomlValue& value, float& field) {
  Expect(IsNumber(value), value, "a number");
  field = static_cast<float>(value.number);
}

void ReadValue(const TomlValue& value, std::string& field) {
  Expect(value.kind == Kind::kText, value, "a string");
  field = value.text;
}

std::string Spelling(const TomlValue& value) {
  if (!IsNumber(value)) {
    if (value.kind != Kind::kText) Refuse("it must be a string");
    return value.text;
  }
  return value.number == INFINITY ? "+inf" : Text("{}", value.number);
}

TomlReader::TomlReader(const TomlValue& table) : table_(table) {
  Expect(table.kind == Kind::kTable, table, "a table");
}

const TomlValue* TomlReader::Find(std::string_view key) {
  known_.emplace_back(key);
  const auto found = std::find_if(table_.members.begin(), table_.members.end(),
                                  [&](const TomlValue& member) { return member.key == key; });
  return found == table_.members.end() ? nullptr : &*found;
}

void TomlReader::Finish() const {
  for (const TomlValue& member : table_.members) {
    if (std::find(known_.begin(), known_.end(), member.key) == known_.end()) {
      Refuse("{}: {}", member.place, UnknownName("key", member.key, known_));
    }
  }
}

}  // namespace lastbit
