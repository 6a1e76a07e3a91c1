// Running probes on a live kernel.
#pragma once

#include <string>
#include <vector>

#include "verify/engine/kernel.h"
#include "verify/identify/identify.h"
#include "verify/identify/probes.h"

namespace lastbit {

// The first of the kernel's variants that computes attention. Refuses a kernel with none.
const Abilities& AttentionVariantOf(const Kernel& kernel);

class KernelProber {
 public:
  KernelProber(Kernel& kernel, const Conventions& conventions);

  // Runs a fresh set of probes. Refuses a kernel that fails an ordinary one, or runs none.
  Observations Run(int round);

  // Probes with the types, widths, heads and pages of `call`, as far as the kernel runs them.
  Observations RunLike(const AttentionProblem& call);

  // What it left out, in sentences.
  const std::vector<std::string>& Notes() const { return notes_; }

  // As the calls named it, if they did.
  const std::string& Device() const { return device_; }

 private:
  // Says whether the kernel ran it.
  bool Observe(const Probe& probe, Observations& seen);
  void ObserveInBothBases(Probe probe, Observations& seen);

  Kernel& kernel_;
  Conventions conventions_;
  std::vector<ProbeShape> shapes_;
  std::vector<std::string> notes_;
  std::string device_;
};

}  // namespace lastbit
