// What is true of a call and of its rows, from which a run learns when a kernel fails.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lastbit {

struct Property {
  enum class Kind {
    kFlag,    // 0 or 1. A call that does not state it has 0.
    kOption,  // A flag for something that a kernel has code of its own for, such as sinks.
    kCount,
    kLength,  // A count of keys or pages.
    kNumber,
  };
  enum class Scope { kCall, kRequest, kRow };

  std::string name;  // As in an Adjustment.
  Kind kind = Kind::kCount;
  Scope scope = Scope::kCall;
  // Of a flag, the clauses "the call has sinks" and "the call has no sinks". Of the others, only
  // the subject: "the number of heads".
  std::string text;
  std::string opposite = {};

  bool IsFlag() const { return kind <= Kind::kOption; }
};

inline constexpr size_t kMostSampledRows = 128;
using RowSet = std::bitset<kMostSampledRows>;

struct Fact {
  Property property;
  std::vector<double> values;  // One for the call, or one for each sampled row.
};

// Of facts that tell failures from passes equally well, the one listed first is named.
struct CallFacts {
  // Samples the rows, with up to half of the places for those that failed.
  CallFacts(std::span<const float> row_ratios, int64_t row_count);

  void AddFlag(std::string name, std::string text, std::string opposite, bool value,
               Property::Kind kind = Property::Kind::kFlag);
  void AddCount(std::string name, std::string subject, int64_t value);

  template <typename ValueOfRow>
  void AddByRow(Property property, const ValueOfRow& value_of) {
    Fact& fact = facts.emplace_back(Fact{std::move(property), {}});
    for (const int64_t row : rows) fact.values.push_back(static_cast<double>(value_of(row)));
  }

  std::vector<int64_t> rows;
  RowSet failed;
  std::vector<Fact> facts;
};

// A new value for one property of a call that is made again.
struct Adjustment {
  std::string name;
  double value = 0;
};
using Adjustments = std::vector<Adjustment>;

}  // namespace lastbit
