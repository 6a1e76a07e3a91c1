// The undeclared conventions and shortcuts of recorded calls. Files may come from many kernels, so
// each keeps the verdict of its own profile, and only the findings are shared.
#pragma once

#include <map>

#include "support/parallel.h"
#include "verify/run/declarations.h"

namespace lastbit {

class FileTraits {
 public:
  // Unless `one_kernel`, cases are of one kernel if they name the same source and profile.
  explicit FileTraits(bool one_kernel = false) : one_kernel_(one_kernel) {}

  struct Explanation {
    Profile in_force;          // With the traits that the kernel has shown.
    bool is_complete = false;  // The case fails by nothing but traits.
    bool wants_diagnosis = true;
  };

  // If `result` is a failure, says in it what a key would explain, and leaves its details to
  // whatever else is wrong.
  Explanation Explain(const Case& source, const Profile& profile, const Execution& execution,
                      CaseResult& result);

  std::vector<RunFinding> Findings() const;
  std::vector<KernelTrait> Traits() const;

 private:
  struct Subject {
    Profile profile;
    Declarations declared;
  };

  bool one_kernel_;
  std::map<std::pair<std::string, std::string>, Subject> subjects_;
};

}  // namespace lastbit
