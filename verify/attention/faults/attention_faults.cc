#include "verify/attention/faults/attention_faults.h"

#include "verify/attention/faults/common_traits.h"
#include "verify/attention/faults/faulty_replay.h"
#include "verify/attention/faults/shrinkers.h"
#include "verify/attention/faults/suspects.h"

namespace lastbit {
namespace {

Abilities PathOf(KernelPath kind) {
  Abilities path;
  path.graph = true;
  path.parameters = {"q", "qo_indptr", "sm_scale", "sinks", "out", "lse"};
  const auto add = [&](std::initializer_list<const char*> names) {
    path.parameters.insert(path.parameters.end(), names.begin(), names.end());
  };
  if (kind == KernelPath::kExpanded) {
    path.op = "attention";
    add({"k", "v", "kv_indptr", "causal"});
  } else if (kind == KernelPath::kSparse || kind == KernelPath::kDsMla) {
    add({"kv_cache", "topk_indices", "topk_length"});
  } else {
    add({"kv_cache", "block_table", "seq_lens", "causal"});
  }
  if (kind == KernelPath::kScaled) {
    add({"kv_scale"});
    path.kv_formats = {"e4m3fn", "same"};
  } else if (kind == KernelPath::kFp8) {
    add({"q_scale", "kv_scale"});
    path.dtypes = {"e4m3fn"};
  } else if (kind == KernelPath::kDsMla) {
    path.dtypes = {"bf16"};
    path.kv_formats = {"fp8_ds_mla"};
  } else if (kind == KernelPath::kMxfp4) {
    add({"kv_scale"});
    path.dtypes = {"bf16"};
    path.kv_formats = {"mxfp4"};
  }
  return path;
}

class Model : public FaultModel {
 public:
  Model() {
    // Faults that need a rare input come first: where one of them fits, it is the better guess.
    for (const auto family :
         {ScaleFaults, CacheFormatFaults, SinkFaults, LseFaults, AddressFaults, EmptyFaults,
          StateFaults, SparseFaults, RowFaults, PagingFaults, PrecisionFaults}) {
      for (const AttentionFault& own : family()) {
        mechanisms_.push_back(own);
        faults_.push_back({std::string(own.name), own.place, std::string(own.wrong),
                           std::string(own.exposed_by), own.variants, std::string(own.contract),
                           static_cast<size_t>(own.path)});
      }
    }
  }

  const AttentionFault& Mechanism(const Fault& fault) const {
    return mechanisms_.at(&fault - faults_.data());
  }

  const std::vector<Fault>& List() const override { return faults_; }

  std::vector<Abilities> Paths() const override {
    std::vector<Abilities> paths;
    for (int kind = 0; kind <= static_cast<int>(KernelPath::kExpanded); ++kind) {
      paths.push_back(PathOf(static_cast<KernelPath>(kind)));
    }
    return paths;
  }

  Emulation Emulate(const Case& source, std::span<const Case> earlier, const Profile& profile,
                    const PlantedFault& planted, const Execution& execution) const override {
    const Scene scene(source, earlier, profile);
    const Defect defect = Plant(scene, planted);
    Emulation emulation{WithOutputs(source, scene.problem, ReplayFaulty(scene, defect, execution)),
                        defect.breaches};
    if (!profile.recipe) {
      emulation.notes.push_back(
          Text("The profile '{}' has no recipe, so a plain split-KV one stands in.", profile.name));
    }
    return emulation;
  }

  Findings Diagnose(const Failure& failure, const CaseResult& result, const Profile& profile,
                    const Execution& execution) const override {
    Scene scene(failure.completed, failure.earlier, profile);
    Findings findings{CommonTraits(scene, result.row_ratios), {}};
    FindSuspects(scene, failure, result.row_ratios, profile.contract, execution.threads, findings);
    return findings;
  }

  std::vector<Shrinker> Shrinkers(const Case& failed, const CaseResult& result,
                                  const Profile& profile) const override {
    return AttentionShrinkers(failed, result.row_ratios, profile);
  }

 private:
  std::vector<AttentionFault> mechanisms_;
  std::vector<Fault> faults_;
};

const Model& TheModel() {
  static const Model kModel;
  return kModel;
}

}  // namespace

const FaultModel& AttentionFaultModel() { return TheModel(); }

const AttentionFault& MechanismOf(const Fault& fault) { return TheModel().Mechanism(fault); }

Defect Plant(const Scene& scene, const PlantedFault& planted) {
  Defect defect(scene, planted.variant);
  if (planted.fault != nullptr) MechanismOf(*planted.fault).plant(scene, defect);
  return defect;
}

}  // namespace lastbit
