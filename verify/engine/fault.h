// A fault is one change to a correct kernel. The same catalogue measures the suite, explains
// failures and documents what goes wrong in practice.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "support/parallel.h"
#include "verify/engine/result.h"
#include "verify/engine/trial.h"

namespace lastbit {

struct Profile;

enum class FaultPlace { kLayout, kRecipe, kResults, kState };
constexpr auto NamesOf(FaultPlace) { return Names("layout", "recipe", "results", "state"); }

struct Fault {
  std::string name;
  FaultPlace place;
  std::string wrong;
  std::string exposed_by;
  std::vector<std::string> variants = {};  // Forms or sizes of it. The first is the default.
  std::string contract = "generic";        // A built-in profile whose contract it breaks.
  size_t kernel_variant = 0;               // Of its model's Variants(), one in which it can show.
};

// A fault in one of its variants, or a correct kernel if `fault` is null.
struct PlantedFault {
  const Fault* fault = nullptr;
  std::string variant;

  // As a user writes it: "name", or "name:variant" for any but the default.
  std::string Spelling() const;
};

// For an emulated kernel, which has no details to give.
std::string BreachText(Breach breach);

struct Emulation {
  Case completed;
  std::vector<Breach> breaches = {};
  std::vector<std::string> notes = {};  // What was assumed, in whole sentences.
};

// A call that failed, and what is known beyond its tensors.
struct Failure {
  const Case& completed;
  std::span<const Case> earlier = {};  // The completed calls before it in its sequence.
  std::vector<Breach> breaches = {};
  Agreement broken = Agreement::kNone;
  std::vector<const Fault*> likely =
      {};                 // Of its op's, those that explained most before; best first.
  bool hurried = false;   // Only those need to be tried.
  bool measured = false;  // A measurement explains it, so a loose fit could only mislead.
  double effort = 1;      // As a share of the work that one search may take.
};

struct Suspect {
  PlantedFault planted;
  std::string evidence;  // Follows "Replaying it": "gives the kernel's output bit for bit".
  bool tentative = false;
};

struct CatalogueMatches {
  std::vector<std::string> observations;  // What the failing rows share, in whole sentences.
  std::vector<Suspect> suspects;          // Likeliest first, each fault once.
  bool exhaustive = true;                 // Every fault was tried.
  bool replayed = true;                   // The likely ones were.
};

// Makes a smaller case of inputs, or nothing if this way of shrinking does not apply.
using Shrinker = std::function<std::optional<Case>()>;

// One op's faults.
class FaultModel {
 public:
  virtual ~FaultModel() = default;

  // Of faults that explain a failure equally well, the one listed first is named first.
  virtual const std::vector<Fault>& List() const = 0;

  // What the emulator offers when it stands in for a live kernel.
  virtual std::vector<Abilities> Variants() const = 0;

  // `source` with the outputs of a kernel that has the fault, after the completed calls `earlier`.
  // Works under any profile.
  virtual Emulation Emulate(const Case& source, std::span<const Case> earlier,
                            const Profile& profile, const PlantedFault& planted,
                            const Execution& execution) const = 0;

  // The default replays every fault on the whole case, and compares the tensors that it changes.
  virtual CatalogueMatches Diagnose(const Failure& failure, const CaseResult& result,
                                    const Profile& profile, const Execution& execution) const;

  // Ways to make a failed case smaller, boldest first. They may refer to `failed`.
  virtual std::vector<Shrinker> Shrinkers(const Case& /*failed*/, const CaseResult& /*result*/,
                                          const Profile& /*profile*/) const {
    return {};
  }
};

// The fault in each of its variants, the default first.
std::vector<PlantedFault> VariantsOf(const Fault& fault);

// The names of the tensors that are in both cases, but with other bytes.
std::vector<std::string> ChangedTensors(const Case& a, const Case& b);

}  // namespace lastbit
