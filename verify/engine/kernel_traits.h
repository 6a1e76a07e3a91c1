// The conventions and shortcuts of a kernel, as an op measures them in its outputs. A trait is
// offered only on evidence of its own: that a wider budget would pass is none.
#pragma once

#include <functional>
#include <span>

#include "emulator/case/case.h"
#include "verify/engine/abilities.h"
#include "verify/engine/result.h"
#include "verify/profile/clauses.h"

namespace lastbit {

struct KernelTrait {
  std::string name;             // A later trait of the same name amends this one.
  std::string summary;          // One sentence, with its cost in accuracy.
  std::vector<Clause> clauses;  // That declare it.
  bool certain = false;         // The evidence holds even if the case fails for another reason too.
  bool catalogued = false;      // The catalogue of faults has it, so a diagnosis can name it.
  bool needs_probe = false;     // A fault can mimic it on inputs that were not designed for it.
  bool doubtful = false;        // So can one that has already failed other cases.
  // If set, makes inputs on which a live kernel that has the trait must still fail.
  std::function<Case(Case)> control = {};

  // Other traits only allow more, but one of the LSE also rules out what the profile says.
  bool IsOfLse() const { return name.starts_with("lse_"); }
};

// A key, with what was measured.
struct MeasuredClause {
  Clause clause;
  std::string reason;
};

struct MeasuredArithmetic {
  std::vector<Detail> lines;
  std::vector<MeasuredClause> narrowings;
};

// Every call that these methods take has its outputs, but for Admit's.
class TraitModel {
 public:
  virtual ~TraitModel() = default;

  // Those that `contract` lacks and that show in a failure. It is quick.
  virtual std::vector<KernelTrait> Conventions(const Case& failed, const CaseResult& result,
                                               const Contract& contract) const = 0;

  // Those that `contract` lacks and that show in calls of one kind. `row_ratios` are those of a
  // lone call's failure, or empty.
  virtual std::vector<KernelTrait> Shortcuts(std::span<const Case> /*calls*/,
                                             std::span<const float> /*row_ratios*/,
                                             const Contract& /*contract*/) const {
    return {};
  }

  // Calls are of one kind if they have the same types.
  virtual std::string KindOf(const Case& /*call*/) const { return ""; }
  virtual std::vector<std::string> Kinds(const Abilities& /*variant*/) const { return {}; }

  // Inputs of one kind on which shortcuts show best.
  virtual std::vector<Case> ShortcutProbes(const Abilities& /*variant*/,
                                           const std::string& /*kind*/) const {
    return {};
  }
  // Further inputs, of many shapes, for Measure.
  virtual std::vector<Case> PrecisionProbes(const Abilities& /*variant*/,
                                            const std::string& /*kind*/) const {
    return {};
  }

  // `contract` already declares the kernel's shortcuts.
  virtual MeasuredArithmetic Measure(std::span<const Case> /*calls*/,
                                     const Contract& /*contract*/) const {
    return {};
  }

  // Replaces the inputs that `contract` excludes. Returns whether there were any.
  virtual bool Admit(Case& call, const Contract& contract) const = 0;

  // A live call records the conventions that it was made under. This corrects them.
  virtual void Restate(Case& /*call*/, std::span<const Clause> /*declared*/) const {}
};

}  // namespace lastbit
