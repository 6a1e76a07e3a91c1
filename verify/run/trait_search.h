// Explains a failure by conventions and shortcuts that its contract lacks. Each must show evidence
// of its own, and the case must then pass with them.
#pragma once

#include <optional>

#include "verify/engine/kernel_traits.h"

namespace lastbit {

struct JudgedCall {
  CaseResult result;
  std::optional<Case> call;  // That the result describes, if the kernel finished it.
};

struct TraitExplanation {
  // If it is complete, those that the case needs. Otherwise those that are certain all the same.
  std::vector<KernelTrait> traits;
  bool complete = false;

  // A diagnosis can only mislead about a shortcut that the catalogue lacks.
  bool WantsDiagnosis() const {
    return !complete || std::ranges::any_of(traits, &KernelTrait::catalogued);
  }
  // For the case that failed.
  std::string Note() const;
};

class TraitSearch {
 public:
  virtual ~TraitSearch() = default;

  // `known` are traits of the same kernel that need no further evidence.
  TraitExplanation Explain(JudgedCall failure, const Contract& contract,
                           std::vector<KernelTrait> known = {});

 private:
  // The same case, as if `traits` were declared too.
  virtual JudgedCall Rejudge(std::span<const KernelTrait> traits) = 0;

  virtual bool Accepts(const KernelTrait& trait, const Case& call, const Contract& contract) = 0;

  // The shortcuts that designed inputs of the same kind as `call` show.
  virtual std::vector<KernelTrait> Probed(const Case& /*call*/, const Contract& /*contract*/) {
    return {};
  }

  // Whether such inputs were tried, so that a shortcut of the kernel would have shown there.
  virtual bool WasProbed() const { return false; }

  // Whether to look for shortcuts in the failure itself, which takes a few tenths of a second.
  virtual bool MayMeasure() { return true; }

  std::vector<KernelTrait> NextTraits(const JudgedCall& failure, const Contract& contract);
  void Prune(std::vector<KernelTrait>& traits, size_t known);

  bool probed_ = false;
  bool measured_ = false;
};

}  // namespace lastbit
