// From a failure to what is wrong: first by measurement, and then by the catalogue's replays. A
// diagnosis never changes a verdict, and one that cannot be made is a note.
#pragma once

#include <map>

#include "verify/engine/fault.h"
#include "verify/engine/symptom.h"
#include "verify/run/run_trial.h"

namespace lastbit {

struct Diagnosis {
  std::vector<Symptom> symptoms;            // Empty if it was not measured.
  bool searched = false;                    // The catalogue was.
  std::vector<std::string> fitting_faults;  // Whose replay gives the kernel's results.
};

// Of all its tensors.
int64_t BytesOf(const Case& call);

// Those of the call that a failed run describes. There is at least one.
std::vector<Symptom> SymptomsOf(const TrialRun& failed, const Profile& profile);

// Fills in `result.diagnosis` and adds notes, if `result` is a failure.
Diagnosis DiagnoseCase(const Case& completed, const Profile& profile, const Execution& execution,
                       CaseResult& result);

// Diagnoses the failures of one kernel. So that one which fails everywhere does not take long, only
// a sample is measured, and after the first few only the faults that have fitted are replayed.
class Diagnostician {
 public:
  Diagnosis Diagnose(TrialRun& run, const Profile& profile, const Execution& execution);

 private:
  struct Record {
    const Fault* fault;
    const FaultModel* model;
    int64_t explained = 0;
    int64_t first = 0;  // Of those, the failures for which it ranked first.
  };

  bool IsSampled(const TrialRun& run);
  CatalogueMatches Investigate(const FaultModel& model, Failure failure, const CaseResult& result,
                               const Profile& profile, const Execution& execution);
  void Remember(const FaultModel& model, const CatalogueMatches& matches);

  std::vector<Record> records_;  // Best first.
  std::map<std::string, int> measured_by_family_;
  int measured_ = 0;
  int measured_large_ = 0;
  std::map<const FaultModel*, int> full_searches_;
};

}  // namespace lastbit
