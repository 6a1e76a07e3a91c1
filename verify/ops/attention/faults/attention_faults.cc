#include "verify/ops/attention/faults/attention_faults.h"

#include "verify/ops/attention/faults/failing_rows.h"
#include "verify/ops/attention/faults/faulty_replay.h"
#include "verify/ops/attention/faults/shrinkers.h"
#include "verify/ops/attention/faults/suspects.h"

namespace lastbit {
namespace {

Abilities VariantOf(KernelVariant kind) {
  Abilities variant;
  variant.graph = true;
  variant.parameters = {"q", "qo_indptr", "sm_scale", "sinks", "out", "lse"};
  const auto add = [&](std::initializer_list<const char*> names) {
    variant.parameters.insert(variant.parameters.end(), names.begin(), names.end());
  };
  if (kind == KernelVariant::kExpanded) {
    variant.op = Name(CacheForm::kExpanded);
    add({"k", "v", "kv_indptr", "causal"});
  } else if (kind == KernelVariant::kPaged) {
    variant.op = Name(CacheForm::kPaged);
    add({"k_cache", "v_cache", "block_table", "seq_lens", "causal", "k_scale", "v_scale"});
    variant.dtypes = {"bf16"};
    variant.kv_formats = {"same", "e4m3fn"};
    variant.scales = {ScaleForm::kHead, ScaleForm::kToken};
  } else if (kind == KernelVariant::kV4) {
    add({"kv_cache", "topk_indices", "topk_length", "extra_kv_cache", "extra_topk_indices",
         "extra_topk_length"});
    variant.dtypes = {"bf16"};
    variant.kv_formats = {"fp8_ds_v4"};
  } else if (kind == KernelVariant::kSparse || kind == KernelVariant::kDsMla) {
    add({"kv_cache", "topk_indices", "topk_length"});
  } else {
    add({"kv_cache", "block_table", "seq_lens", "causal"});
  }
  if (kind == KernelVariant::kDense) {
    add({"window_left", "window_right", "attention_chunk", "causal_align", "mask", "softcap",
         "alibi_slopes", "bias"});
  } else if (kind == KernelVariant::kScaled) {
    add({"kv_scale"});
    variant.kv_formats = {"e4m3fn", "same"};
  } else if (kind == KernelVariant::kFp8) {
    add({"q_scale", "kv_scale"});
    variant.dtypes = {"e4m3fn"};
  } else if (kind == KernelVariant::kDsMla) {
    variant.dtypes = {"bf16"};
    variant.kv_formats = {"fp8_ds_mla"};
  } else if (kind == KernelVariant::kMxfp4) {
    add({"kv_scale"});
    variant.dtypes = {"bf16"};
    variant.kv_formats = {"mxfp4"};
  }
  return variant;
}

class Model : public FaultModel {
 public:
  Model() {
    // Faults that need a rare input come first: where one of them fits, it is the better guess.
    for (const auto family : {RuleFaults, HeadFaults, ScaleFaults, CacheFormatFaults, SinkFaults,
                              LseFaults, AddressFaults, EmptyFaults, StateFaults, SparseFaults,
                              RowFaults, PagingFaults, PrecisionFaults}) {
      for (const AttentionFault& own : family()) {
        mechanisms_.push_back(own);
        faults_.push_back({std::string(own.name), own.place, std::string(own.wrong),
                           std::string(own.exposed_by), own.variants, std::string(own.contract),
                           static_cast<size_t>(own.kernel_variant)});
      }
    }
  }

  const AttentionFault& Mechanism(const Fault& fault) const {
    return mechanisms_.at(&fault - faults_.data());
  }

  const std::vector<Fault>& List() const override { return faults_; }

  std::vector<Abilities> Variants() const override {
    std::vector<Abilities> variants;
    for (int kind = 0; kind <= static_cast<int>(KernelVariant::kV4); ++kind) {
      variants.push_back(VariantOf(static_cast<KernelVariant>(kind)));
    }
    return variants;
  }

  Emulation Emulate(const Case& source, std::span<const Case> earlier, const Profile& profile,
                    const PlantedFault& planted, const Execution& execution) const override {
    const CallContext context(source, earlier, profile);
    const FaultHooks hooks = Plant(context, planted);
    Emulation emulation{
        WithOutputs(source, context.problem, ReplayFaulty(context, hooks, execution)),
        hooks.breaches};
    if (!profile.recipe) {
      emulation.notes.push_back(
          Text("The profile '{}' has no recipe, so a plain split-KV one stands in.", profile.name));
    }
    if (auto note = IgnoredSplitCount(context.problem, context.recipe)) {
      emulation.notes.push_back(std::move(*note));
    }
    return emulation;
  }

  CatalogueMatches Diagnose(const Failure& failure, const CaseResult& result,
                            const Profile& profile, const Execution& execution) const override {
    CallContext context(failure.completed, failure.earlier, profile);
    CatalogueMatches matches;
    if (std::string rows = FailingRowsText(context, result.row_ratios); !rows.empty())
      matches.observations.push_back(std::move(rows));
    FindSuspects(context, failure, result.row_ratios, profile.contract, execution.threads, matches);
    return matches;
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

FaultHooks Plant(const CallContext& context, const PlantedFault& planted) {
  FaultHooks hooks(context, planted.variant);
  if (planted.fault != nullptr) MechanismOf(*planted.fault).plant(context, hooks);
  return hooks;
}

}  // namespace lastbit
