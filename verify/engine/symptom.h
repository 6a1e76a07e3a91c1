// What is wrong in a failed call, as measured in its results.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>

namespace lastbit {

// How much a symptom tells, the most first.
enum class Insight {
  kCause,         // One mistake gives the kernel's results to within rounding: "scale times 1.03".
  kKind,          // So does a kind of mistake, with a size fitted to each row.
  kCircumstance,  // It says what the inputs of the failed rows have in common, which may be chance.
  kDescription,   // It says what the error looks like.
  kBare,          // It says little more than that the call failed.
};

struct Symptom {
  std::string key;  // "family/form". Calls that are wrong in the same way have the same key.
  Insight insight = Insight::kBare;
  std::string text;     // A sentence without its full stop.
  double size = 0;      // The logarithm of a fitted factor, if it has one.
  double evidence = 0;  // Of two with one key, the one that rests on more is worded better.

  std::string_view Family() const { return std::string_view(key).substr(0, key.find('/')); }
  bool Explains() const { return insight <= Insight::kKind; }

  // Fitted factors differ a little from call to call.
  bool Matches(const Symptom& other) const {
    const double larger = std::max(std::fabs(size), std::fabs(other.size));
    return key == other.key && std::fabs(size - other.size) <= std::min(larger / 4, 0.03);
  }
};

}  // namespace lastbit
