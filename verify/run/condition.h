// Learns when a kernel fails from the facts of all its calls: a few criteria that every failing row
// meets, and that as few passing rows as possible do.
#pragma once

#include <map>

#include "verify/engine/call_facts.h"

namespace lastbit {

// The facts of one call, by the numbers that Properties gave them.
struct ObservedCall {
  double Value(size_t property, size_t row) const;  // NaN if the call does not state it.

  std::vector<std::vector<double>> values;
  RowSet rows;
  RowSet failed;
  bool is_probe = false;      // It was made to test a condition, and is no case of the run.
  bool failed_whole = false;  // As by a crash. Any of its rows may be to blame.
};

class Properties {
 public:
  // `failed` is the call's verdict.
  ObservedCall Observe(CallFacts facts, bool failed);

  size_t Size() const { return properties_.size(); }
  const Property& operator[](size_t index) const { return properties_[index]; }

 private:
  std::vector<Property> properties_;
  std::map<std::string, size_t> indices_;
};

struct Criterion {
  enum class Relation {
    kFlagSet,
    kFlagClear,
    kAtLeast,
    kAtMost,
    kRemainder,
    kNoMultiple,
    kNoPowerOfTwo
  };

  size_t property = 0;
  Relation relation = Relation::kFlagSet;
  double value = 0;  // The threshold, or the remainder.
  int64_t modulus = 0;
  // Of a threshold: the values beyond it in rows that passed and met the other criteria, the
  // nearest first, and the middle one by weight.
  std::vector<double> passes = {};
  double usual_pass = 0;

  bool IsThreshold() const {
    return relation == Relation::kAtLeast || relation == Relation::kAtMost;
  }
  bool Holds(double own) const;
  RowSet RowsOf(const ObservedCall& call) const;
  // It stays the same as a threshold moves.
  auto Identity() const { return std::tuple(property, relation, modulus); }
};

using Condition = std::vector<Criterion>;

// What new calls have shown of a criterion.
enum class Trust { kConfirmed, kRefuted, kUntestable };
using Trusts = std::map<decltype(Criterion().Identity()), Trust>;

struct ConditionEvidence {
  std::vector<const ObservedCall*> failing;  // Whose failure is to be explained.
  std::vector<const ObservedCall*> all;      // Their rows that passed count against a criterion.
};

enum class Proposing {
  kSure,     // Criteria that are confirmed, or that chance would not give.
  kHopeful,  // Also those that are still to be tested.
  kOptions,  // Only sure ones that say that the call has an option.
};

Condition LearnCondition(const Properties& properties, const ConditionEvidence& evidence,
                         const Trusts& trusts, Proposing proposing);

// Whether any row of the call meets it; of a failed call, any row that failed.
bool Meets(const ObservedCall& call, const Condition& condition);

// "the number of heads is below 16 and the call has sinks"
std::string ConditionText(const Properties& properties, const Condition& condition);

}  // namespace lastbit
