// An op is one kind of kernel call. The command, the runner and the reports know ops only through
// this interface.
#pragma once

#include <string_view>
#include <vector>

#include "emulator/case/case.h"
#include "support/parallel.h"
#include "verify/engine/error_figures.h"
#include "verify/engine/expectations.h"
#include "verify/engine/field.h"
#include "verify/engine/result.h"
#include "verify/engine/trial.h"

namespace lastbit {

class CallingConvention;
class Digest;
class FailureModel;
class FaultModel;
class TraitModel;
struct Profile;

// The pages of a cache that a call's rows read.
struct PagesRead {
  int64_t page_count = 0;  // Of the cache.
  int64_t page_size = 1;
  std::vector<int64_t> pages = {};  // Ascending.

  // The same of `extra_kv_cache`.
  int64_t extra_page_count = 0;
  int64_t extra_page_size = 1;
  std::vector<int64_t> extra_pages = {};
};

// Every method throws InputError for a case that it cannot use.
class Op {
 public:
  virtual ~Op() = default;

  virtual const FieldTable& Fields() const = 0;

  // The version of the case format that the case needs, whatever fields it uses. It never throws.
  virtual int VersionOf(const Case& /*source*/) const { return 1; }

  // What the case holds, in words.
  virtual std::vector<Detail> Describe(const Case& source, const Profile& profile) const = 0;

  // What a call asks of a kernel besides its optional fields, and the demands whose absence from a
  // run is worth a word.
  virtual std::vector<Detail> DemandsOf(const Case& /*source*/, const Profile& /*profile*/) const {
    return {};
  }
  virtual std::vector<Detail> UsualDemands() const { return {}; }

  // Judges the case's outputs. The caller fills in the name, profile and tier.
  virtual CaseResult Verify(const Case& source, const Profile& profile, Tier tier,
                            const Execution& execution) const = 0;

  // The same case with the outputs of the profile's recipe. `notes` receives what was assumed.
  virtual Case Emulate(const Case& source, const Profile& profile, const Execution& execution,
                       std::vector<std::string>& notes) const = 0;
  Case Emulate(const Case& source, const Profile& profile, const Execution& execution) const {
    std::vector<std::string> notes;
    return Emulate(source, profile, execution, notes);
  }

  // The case needs no outputs. Refused if they are not real numbers with a budget.
  virtual Expectations Expect(const Case& source, const Profile& profile,
                              const ExpectationSettings& settings,
                              const Execution& execution) const = 0;

  // The parts of a Fingerprint. Saved reports hold digests, so those of a case must never change.
  virtual void AddToDigests(const Case& call, const Profile& profile, Digest& inputs,
                            Digest& outputs) const = 0;
  virtual std::optional<Accuracy> AccuracyOf(const Case& /*call*/, const CaseResult& /*result*/,
                                             const Profile& /*profile*/, Effort /*effort*/,
                                             int /*threads*/) const {
    return std::nullopt;
  }

  // For an op that has the field `page_ids`. It reads no element of the cache.
  virtual PagesRead PagesReadBy(const Case& /*source*/, const Profile& /*profile*/) const {
    return {};
  }

  // The trials for one variant of a live kernel. They depend on nothing but the arguments.
  virtual std::vector<Trial> Suite(const Abilities& /*abilities*/, const Profile& /*profile*/,
                                   SuiteSize /*size*/, uint64_t /*seed*/) const {
    return {};
  }

  // How a live kernel is called; null if the op can be verified from files only.
  virtual const CallingConvention* LiveConvention() const { return nullptr; }

  virtual const FailureModel& Failures() const = 0;

  // Null if the catalogue has no faults for this op.
  virtual const FaultModel* Faults() const { return nullptr; }

  // Null if no contract key declares a convention or shortcut of this op.
  virtual const TraitModel* Traits() const { return nullptr; }

  // For a numerics study. `result` is the call's verdict.
  virtual std::optional<ErrorStudy> Study(const Case& /*call*/, const CaseResult& /*result*/,
                                          const Profile& /*profile*/) const {
    return std::nullopt;
  }
};

}  // namespace lastbit
