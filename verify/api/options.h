// What the command's flags and Python's keywords ask of a job.
#pragma once

#include <string>
#include <vector>

#include "support/parallel.h"
#include "verify/engine/tier.h"
#include "verify/engine/trial.h"
#include "verify/run/open_kernel.h"

namespace lastbit {

class Gpu;

// The flags of `verify --kernel`.
struct LiveOptions {
  std::string kernel;
  KernelOptions flags;
  SuiteSize suite = SuiteSize::kQuick;
  uint64_t seed = 0;
  std::string failures = "lastbit-failures";
};

struct VerifyOptions {
  std::vector<std::string> cases;  // Files or folders.
  std::string profile;
  Tier tier = Tier::kTight;
  std::vector<std::string> only;
  std::string shard;
  std::vector<std::string> require;
  bool list = false;
  bool fail_fast = false;
  std::string known_failures;
  std::string json;  // This and the next three are where to write reports.
  std::string junit;
  std::string markdown;
  std::string html;
  int threads = 1;
  const Gpu* gpu = nullptr;  // For the CUDA judge.
  LiveOptions live;

  // For calls that no progress bar follows.
  Execution Unwatched() const { return {threads, {}, gpu}; }
};

struct IdentifyOptions {
  std::vector<std::string> cases;
  std::string kernel;
  KernelOptions flags;
  std::string output;
  std::string profile;
  bool from_scratch = false;
  double effort = 1;
  int threads = 1;
};

}  // namespace lastbit
