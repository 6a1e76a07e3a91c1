#include "verify/engine/step.h"

#include "emulator/cache/cache_image.h"
#include "emulator/case/arrays.h"
#include "verify/engine/field_digest.h"
#include "verify/engine/input_changes.h"
#include "verify/engine/step_failures.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr int kFullSuiteDraws = 8;

// Every request has the same number of queries, which is what a missing `qo_indptr` means.
bool IsEvenlyDealt(const Tensor& qo_indptr) {
  const std::vector<int64_t> offsets = ReadIntegers(qo_indptr, "qo_indptr");
  for (int64_t i = 2; i < std::ssize(offsets); ++i) {
    if (offsets[i] != i * offsets[1]) return false;
  }
  return true;
}

class StepConvention final : public CallingConvention {
 public:
  explicit StepConvention(const Step& step) : step_(step) {}

  std::string Missing(const Abilities& variant) const override {
    for (const std::vector<std::string>& names : step_.essential) {
      if (std::none_of(names.begin(), names.end(),
                       [&](auto& name) { return variant.Takes(name); })) {
        return Text("'{}'", Join(names, "' or '"));
      }
    }
    return "";
  }

  void InferTypes(Abilities& variant) const override { variant.dtypes = step_.dtypes; }

  Call LayOut(const Case& source, const Abilities& variant, const Profile& profile,
              CallMode /*mode*/) const override {
    Call call;
    call.recorded = source;
    const FieldTable fields = FieldsFor(source, variant, profile);
    RequirePlainFields(fields, source, variant);
    PassPlainFields(fields, variant, call);
    AddOutputs(step_.emulate(call.recorded, profile, {}), variant, call);
    return call;
  }

 private:
  // The table, with what depends on the call filled in.
  FieldTable FieldsFor(const Case& source, const Abilities& variant, const Profile& profile) const {
    FieldTable fields = step_.fields;
    for (Field& field : fields) {
      if (field.name == "lse_base") {
        field.neutral = std::string(Name(profile.contract.conventions.lse_base));
      }
      const Tensor* tensor = source.Find(field.name);
      if (tensor == nullptr || !field.IsInputTensor() || variant.Takes(field.name)) continue;
      if (variant.Takes(std::string(kAfter) + field.name) ||
          (field.name == "qo_indptr" && IsEvenlyDealt(*tensor))) {
        field.passing = Passing::kOptional;
      }
    }
    return fields;
  }

  // The emulator's outputs give the shapes. A cache's buffer starts as the cache before the call.
  void AddOutputs(const Case& emulated, const Abilities& variant, Call& call) const {
    const auto taken = [&](const std::string& name) { return variant.Takes(name); };
    const std::vector<std::string> outputs = NamesWhere(step_.fields, &Field::IsOutput);
    const bool only_taken = step_.outputs_on_request && std::ranges::any_of(outputs, taken);
    for (const std::string& name : outputs) {
      call.recorded.tensors.erase(name);
      const Tensor* tensor = emulated.Find(name);
      if (tensor == nullptr && only_taken && taken(name)) {
        throw Inexpressible(Text("the case does not determine '{}'", name));
      }
      if (tensor == nullptr || (only_taken && !taken(name))) continue;
      const Tensor* before =
          name.starts_with(kAfter) ? call.recorded.Find(name.substr(kAfter.size())) : nullptr;
      const Tensor poison = {tensor->dtype, tensor->shape, ContiguousStrides(tensor->shape),
                             nullptr, nullptr};
      call.outputs.push_back({name, before != nullptr ? Contiguous(*before) : poison});
    }
  }

  const Step& step_;
};

class StepFaults final : public FaultModel {
 public:
  explicit StepFaults(const Step& step) : step_(step), failures_(step) {
    for (const StepFault& entry : step.faults) list_.push_back(entry.fault);
  }

  const std::vector<Fault>& List() const override { return list_; }

  std::vector<Abilities> Variants() const override {
    Abilities variant;
    variant.op = step_.name;
    variant.dtypes = step_.dtypes;
    for (const Field& field : step_.fields) {
      if (field.IsParameter() && !field.IsOutput()) variant.parameters.push_back(field.name);
    }
    return {variant};
  }

  Emulation Emulate(const Case& source, std::span<const Case> /*earlier*/, const Profile& profile,
                    const PlantedFault& planted, const Execution& execution) const override {
    const auto correct = [&](const Case& call) { return step_.emulate(call, profile, execution); };
    if (planted.fault == nullptr) return {correct(source)};
    Planting planting = {source, planted.variant, profile, execution, correct};
    const Case faulty = step_.faults.at(planted.fault - list_.data()).plant(planting);
    Case completed = source;
    for (const std::string& name : NamesWhere(step_.fields, &Field::IsOutput)) {
      if (const Tensor* tensor = faulty.Find(name)) completed.tensors[name] = *tensor;
    }
    return {completed};
  }

  CatalogueMatches Diagnose(const Failure& failure, const CaseResult& result,
                            const Profile& profile, const Execution& execution) const override {
    const Case completed = step_.canonical ? step_.canonical(failure.completed) : failure.completed;
    return FaultModel::Diagnose({completed, failure.earlier, failure.breaches, failure.broken},
                                result, profile, execution);
  }

  std::vector<Shrinker> Shrinkers(const Case& failed, const CaseResult& result,
                                  const Profile& /*profile*/) const override {
    return failures_.Shrinkers(failed, result);
  }

 private:
  const Step& step_;
  StepFailures failures_;
  std::vector<Fault> list_;
};

class OpOfStep final : public Op {
 public:
  explicit OpOfStep(Step step)
      : step_(std::move(step)), convention_(step_), faults_(step_), failures_(step_) {
    step_.fields = JoinFields({step_.fields, OriginFields()});
    SetAxes(step_.fields, {"seq_lens", "block_table"}, {{FieldAxis::kRequests}});
  }

  const FieldTable& Fields() const override { return step_.fields; }
  const TraitModel* Traits() const override { return step_.traits; }

  std::vector<Detail> Describe(const Case& source, const Profile& profile) const override {
    return step_.describe(source, profile);
  }
  CaseResult Verify(const Case& source, const Profile& profile, Tier tier,
                    const Execution& execution) const override {
    return step_.judge(source, profile, tier, execution);
  }
  Case Emulate(const Case& source, const Profile& profile, const Execution& execution,
               std::vector<std::string>& /*notes*/) const override {
    return step_.emulate(source, profile, execution);
  }
  Expectations Expect(const Case& source, const Profile& profile,
                      const ExpectationSettings& settings,
                      const Execution& execution) const override {
    if (step_.expect) return step_.expect(source, profile, settings, execution);
    Refuse("the op '{}' gives indices or stored codes, and has no fp64 reference: use emulate",
           step_.name);
  }
  void AddToDigests(const Case& call, const Profile& /*profile*/, Digest& inputs,
                    Digest& outputs) const override {
    DigestStoredFields(step_.fields, call, inputs, outputs);
    DigestLaterFields(step_.fields, call, inputs);
  }
  PagesRead PagesReadBy(const Case& source, const Profile& profile) const override {
    return step_.pages_read ? step_.pages_read(source, profile) : PagesRead();
  }
  const CallingConvention* LiveConvention() const override { return &convention_; }
  const FaultModel* Faults() const override { return &faults_; }
  const FailureModel& Failures() const override { return failures_; }

  std::vector<Trial> Suite(const Abilities& variant, const Profile& profile, SuiteSize size,
                           uint64_t seed) const override {
    std::vector<std::string> dtypes = step_.dtypes;
    std::erase_if(dtypes,
                  [&](auto& dtype) { return std::ranges::count(variant.dtypes, dtype) == 0; });
    std::vector<Trial> trials;
    if (dtypes.empty()) return trials;
    for (int draw = 0; draw < (size == SuiteSize::kFull ? kFullSuiteDraws : 1); ++draw) {
      for (const std::string& dtype : dtypes) {
        for (const Family& family : step_.families) {
          trials.push_back(TrialOf(family, dtype, draw, variant, seed, /*sized=*/false));
        }
      }
    }
    Trial remembered = trials.front();
    remembered.id = step_.name + ".remembered";
    remembered.edition = 2;
    remembered.adjust = {};
    remembered.make = [this, trials, variant, profile] {
      return WithEachInputChanged(FirstExpressible(trials, variant, profile), profile);
    };
    trials.push_back(std::move(remembered));
    for (size_t i = 0; i < step_.sizes.size(); ++i) {  // They take the types in turn.
      if (step_.sizes[i].suite > size) continue;
      trials.push_back(TrialOf(step_.sizes[i].family, dtypes[i % dtypes.size()], 0, variant, seed,
                               /*sized=*/true));
    }
    return trials;
  }

 private:
  Trial TrialOf(const Family& family, const std::string& dtype, int draw, const Abilities& variant,
                uint64_t seed, bool sized) const {
    Trial trial;
    trial.id = Text("{}.{}", step_.name, family.id);
    if (step_.dtypes.size() > 1) trial.id += "." + dtype;
    if (draw > 0) trial.id += Text(".{}", draw);
    if (sized) trial.edition = 3;
    trial.make = [this, &family, id = trial.id, dtype, variant, seed, sized] {
      Draw source = {Random(seed, id), FormatNamed(dtype), variant, sized};
      Case made = family.make(source);
      made.name = id;
      made.metadata["op"] = step_.name;
      return std::vector{made};
    };
    trial.adjust = [this, make = trial.make](const Adjustments& adjustments) {
      return failures_.Adjusted(make().front(), adjustments);
    };
    return trial;
  }

  // Or the first, if `variant` can express none.
  std::vector<Case> FirstExpressible(std::span<const Trial> trials, const Abilities& variant,
                                     const Profile& profile) const {
    for (const Trial& trial : trials) {
      std::vector<Case> calls = trial.make();
      try {
        convention_.LayOut(calls.front(), variant, profile, CallMode::kFresh);
      } catch (const Inexpressible&) {
        continue;
      }
      return calls;
    }
    return trials.front().make();
  }

  // Adds calls that each differ from the one before in one tensor, where two of its entries can
  // change places and leave a valid call with another result.
  std::vector<Case> WithEachInputChanged(std::vector<Case> calls, const Profile& profile) const {
    constexpr int64_t kMostTried = 4;
    Case answer = step_.emulate(calls.back(), profile, {});
    for (const std::string& name : NamesWhere(step_.fields, &Field::IsInputTensor)) {
      const Tensor* input = calls.back().Find(name);
      const int64_t entries = input == nullptr || input->Rank() == 0 ? 0 : input->shape[0];
      for (int64_t end = std::min(entries, kMostTried + 1); end >= 2; --end) {
        Case next = calls.back();
        next.tensors[name] = WithEntriesSwapped(*input, end - 2);
        if (step_.is_usual && !step_.is_usual(next)) continue;
        try {
          Case other = step_.emulate(next, profile, {});
          if (ChangedTensors(other, answer).size() < 2) continue;  // One is the input itself.
          step_.judge(other, profile, Tier::kBound, {});
          answer = std::move(other);
        } catch (const InputError&) {
          continue;
        }
        calls.push_back(std::move(next));
        break;
      }
    }
    return calls;
  }

  Step step_;
  StepConvention convention_;
  StepFaults faults_;
  StepFailures failures_;
};

}  // namespace

void JudgeAndExpectWith(KeepingJudge judge, Step& step) {
  step.judge = [judge](const Case& source, const Profile& profile, Tier tier,
                       const Execution& execution) {
    return judge(source, profile, tier, execution, nullptr);
  };
  step.expect = [judge, emulate = step.emulate](const Case& source, const Profile& profile,
                                                const ExpectationSettings& settings,
                                                const Execution& execution) {
    const Case emulated = emulate(source, profile, execution);
    Expectations kept = {{emulated.Require("out").shape, settings.tier.has_value()}};
    if (emulated.Find("lse") != nullptr) kept.lse.emplace();
    judge(emulated, profile, settings.tier.value_or(Tier::kBound), execution, &kept);
    return kept;
  };
}

std::unique_ptr<const Op> MakeStepOp(Step step) {
  return std::make_unique<OpOfStep>(std::move(step));
}

}  // namespace lastbit
