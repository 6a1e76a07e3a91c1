// Judging one recorded call, for `verify` and `diff`.
#pragma once

#include "support/parallel.h"
#include "verify/profile/profile.h"
#include "verify/run/file_findings.h"
#include "verify/run/fingerprint.h"

namespace lastbit {

struct FileSettings {
  std::optional<Profile> profile;
  Tier tier = Tier::kTight;
  std::optional<Effort> fingerprint = {};
  bool diagnose = true;
  FileFindings* findings = nullptr;  // If given, the case counts toward them.
};

// A bad file gives the verdict `error`, and does not throw.
CaseResult VerifyFile(const std::string& path, const FileSettings& settings,
                      const Execution& execution);

}  // namespace lastbit
