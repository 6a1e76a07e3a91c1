// The subcommands. Each returns the exit status, and throws InputError for bad usage.
#pragma once

#include <string>
#include <vector>

#include "verify/tier.h"

namespace lastbit {

struct VerifyOptions {
  std::vector<std::string> cases;  // Files or folders.
  std::string profile;
  Tier tier = Tier::kTight;
  std::string json;
  int threads = 1;
};

struct EmulateOptions {
  std::string input;
  std::string output;
  std::string profile;
  int threads = 1;
};

struct ProbeOptions {
  std::string output;  // A folder for the inputs and results.
  std::string hip_library;
  int results = 65536;  // For each instruction.
  uint64_t seed = 0;
  int threads = 1;
};

int RunVerify(const VerifyOptions& options);
int RunEmulate(const EmulateOptions& options);
int RunInspect(const std::vector<std::string>& cases, const std::string& profile);
// Lists the built-in profiles, or prints the one named.
int RunProfiles(const std::string& name);
int RunProbe(const ProbeOptions& options);

}  // namespace lastbit
