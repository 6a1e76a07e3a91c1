// The subcommands. Each returns the exit status, and throws InputError for bad usage.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "verify/api/options.h"
#include "verify/engine/judge_kind.h"
#include "verify/report/run_origin.h"

namespace lastbit {

struct DiffOptions {
  std::string old_side;  // A JSON report, a case file or a folder of cases.
  std::string new_side;
  std::string profile;
  std::optional<Tier> tier;
  bool allow_missing = false;
  bool allow_moved = false;
  std::string json;
  std::string junit;
  std::string markdown;
  std::string html;
  int threads = 1;
};

struct EmulateOptions {
  std::string input;
  std::string output;
  std::string profile;
  std::string fault;
  int threads = 1;
};

struct ProbeOptions {
  std::string output;  // A folder for the inputs and results.
  std::string hip_library;
  int results = 65536;  // For each instruction.
  uint64_t seed = 0;
  int threads = 1;
};

struct MetadataOptions {
  std::string input;
  std::string output;
  std::string json;
};

int RunCalibrate(const VerifyOptions& options, const std::string& output);
int RunIdentify(const IdentifyOptions& options);
int RunCheckMetadata(const MetadataOptions& options);
int RunVerify(VerifyOptions options, JudgeKind judge, const RunOrigin& origin);
int RunDiff(const DiffOptions& options, const RunOrigin& origin);
int RunEmulate(const EmulateOptions& options);
int RunInspect(const std::vector<std::string>& cases, const std::string& profile);
// Lists the built-in profiles, or prints the one named.
int RunProfiles(const std::string& name);
// Lists the catalogue, or describes the fault named.
int RunFaults(const std::string& name);
int RunProbe(const ProbeOptions& options);

}  // namespace lastbit
