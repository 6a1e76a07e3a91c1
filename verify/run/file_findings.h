// The findings of recorded calls. Cases are of one kernel if they name the same source and profile.
#pragma once

#include "verify/run/failure_log.h"
#include "verify/run/file_traits.h"

namespace lastbit {

class FileFindings {
 public:
  // Explains `result` if it is a failure. A pass only helps to tell when others fail. `path` may be
  // empty.
  void Study(const Case& source, const Profile& profile, const Execution& execution,
             const std::string& path, CaseResult& result);

  // What is wrong comes before what a contract could allow.
  std::vector<RunFinding> Findings();

 private:
  FileTraits traits_;
  std::map<std::pair<std::string, std::string>, FailureLog> logs_;
};

}  // namespace lastbit
