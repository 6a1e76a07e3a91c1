// One entry of a suite: a call or a sequence of calls, with one verdict.
#pragma once

#include <functional>

#include "verify/engine/call_facts.h"
#include "verify/engine/kernel.h"

namespace lastbit {

enum class SuiteSize { kQuick, kFull };
constexpr auto NamesOf(SuiteSize) { return Names("quick", "full"); }

// What a trial's outputs must have in common, besides each being right.
enum class Agreement {
  kNone,
  kRepeatable,      // The calls are identical, and so must be all their bits.
  kBatchInvariant,  // The calls share their first request, whose bits must not change.
  kPageInvariant,   // The calls hold the same keys in other pages, and no bit may change.
};
constexpr auto NamesOf(Agreement) {
  return Names("none", "repeatable", "batch-invariant", "page-invariant");
}

struct Trial {
  std::string id;  // Letters, digits and "-_.+", so that it can name a file.
  // Generates the calls, the same every time. Empty if the trial is skipped.
  std::function<std::vector<Case>()> make;
  std::string skipped_because;
  CallMode mode = CallMode::kFresh;
  Agreement agreement = Agreement::kNone;
  size_t variant = 0;  // Which of the kernel's variants it was made for.
  // If not empty, the trial asks for something that a kernel may lack. It starts in a fresh
  // process, and is skipped for this reason if its first call fails.
  std::string excuse = {};
  // Those of a later release run after all earlier ones, which thus keep their shards.
  int edition = 1;
  bool needs_cuda_judge = false;  // The CPU would take minutes.
  // If set, makes the first call again with other values of its properties. Gives nothing for one
  // that cannot be changed so, or that the kernel does not take.
  std::function<std::optional<Case>(const Adjustments&)> adjust = {};
};

}  // namespace lastbit
