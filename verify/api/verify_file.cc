#include "verify/api/verify_file.h"

#include "emulator/case/case_file.h"
#include "verify/ops/registry.h"
#include "verify/run/demands.h"
#include "verify/run/diagnosis.h"

namespace lastbit {

CaseResult VerifyFile(const std::string& path, const FileSettings& settings,
                      const Execution& execution) {
  CaseResult result;
  try {
    const Case source = LoadCase(path);
    const Profile profile = ProfileFor(source, settings.profile);
    result = VerifyCase(source, profile, settings.tier, execution);
    RecordCall(source, profile, result);
    if (settings.findings != nullptr) {
      settings.findings->Study(source, profile, execution, path, result);
    } else if (settings.diagnose) {
      DiagnoseCase(source, profile, execution, result);
    }
    if (settings.fingerprint) {
      result.fingerprint =
          FingerprintOf({&source, 1}, result, profile, *settings.fingerprint, execution.threads);
    }
  } catch (const InputError& error) {
    result.name = Stem(path);
    result.tier = settings.tier;
    result.summary = error.what();
  }
  result.path = path;
  return result;
}

}  // namespace lastbit
