// The ops around attention are plain functions from named tensors to named tensors. Each states
// only what is its own, as a Step; running it live, its suite and its faults are common.
#pragma once

#include "support/random.h"
#include "verify/engine/calling_convention.h"
#include "verify/engine/fault.h"
#include "verify/engine/op.h"
#include "verify/engine/symptom.h"

namespace lastbit {

// What a family's inputs are drawn from.
struct Draw {
  Random random;
  Format format;
  const Abilities& variant;
  bool uses_end_pages = false;  // The first and the last page of a cache hold keys.

  // `usual` if the kernel takes it, else the nearest that it does.
  int64_t Heads(int64_t usual) const;
  int64_t PageSize(int64_t usual) const;

  // Bell-shaped values.
  std::vector<float> Values(int64_t count, double deviation, double mean = 0);
  Tensor Noise(const Shape& shape, double deviation, double mean = 0);

  // A block table that deals out all pages but one in random order: page 0, unless the end pages
  // are used. Spare entries name page 0.
  Tensor ShuffledTable(std::span<const int64_t> lengths, int64_t page_size);
};

int64_t PagesFor(std::span<const int64_t> lengths, int64_t page_size);  // Page 0 included.
Tensor ListOf(const std::vector<int64_t>& values);
Tensor OffsetsOf(const std::vector<int64_t>& counts);  // 0, then the running sums.

// Inputs that are designed to expose some faults.
struct Family {
  std::string id;
  std::function<Case(Draw&)> make;
};

// A family that is there for its sizes. It is drawn once, and uses the end pages.
struct SizedFamily {
  SuiteSize suite;  // The smallest that has it.
  Family family;
};

// What a fault has to work with.
struct Planting {
  Case source;  // Its own copy.
  const std::string& variant;
  const Profile& profile;
  const Execution& execution;
  std::function<Case(const Case&)> correct;  // The emulator.
};

struct StepFault {
  Fault fault;
  std::function<Case(Planting&)> plant;  // Only the outputs of its result are kept.
};

struct Step {
  std::string name;
  FieldTable fields;  // Digests follow the order of the settings.
  // A kernel asks for at least one name of each list.
  std::vector<std::vector<std::string>> essential;
  std::vector<std::string> dtypes = {"bf16", "fp16"};
  // A kernel that asks for some outputs' buffers gives only those.
  bool outputs_on_request = false;

  std::function<std::vector<Detail>(const Case&, const Profile&)> describe;
  std::function<CaseResult(const Case&, const Profile&, Tier, const Execution&)> judge;
  std::function<Case(const Case&, const Profile&, const Execution&)> emulate;
  // Unless the outputs are indices or stored codes.
  std::function<Expectations(const Case&, const Profile&, const ExpectationSettings&,
                             const Execution&)>
      expect;
  // If it has the field `page_ids`.
  std::function<PagesRead(const Case&, const Profile&)> pages_read;
  // Of outputs that mean the same, the form that the emulator gives. Optional.
  std::function<Case(Case)> canonical;

  // Symptoms that only this op can tell. Optional.
  std::function<std::vector<Symptom>(const Case&, const CaseResult&, const Profile&)> measure;

  // Whether engines make such calls. A suite leaves out the valid ones that they do not. Optional.
  std::function<bool(const Case&)> is_usual;

  std::vector<Family> families;
  std::vector<SizedFamily> sizes;
  std::vector<StepFault> faults;
  const TraitModel* traits = nullptr;
};

// A judge that hands its last argument to its ElementJudge.
using KeepingJudge = CaseResult (*)(const Case&, const Profile&, Tier, const Execution&,
                                    Expectations* kept);

// Sets `judge` and `expect` of a step that has its `emulate`, and that works out what it expects
// only while it judges.
void JudgeAndExpectWith(KeepingJudge judge, Step& step);

std::unique_ptr<const Op> MakeStepOp(Step step);

// For the table of ops.
template <Step (*kMake)()>
const Op& StepOp() {
  static const std::unique_ptr<const Op> kOp = MakeStepOp(kMake());
  return *kOp;
}

}  // namespace lastbit
