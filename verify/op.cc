#include "verify/op.h"

#include <new>

#include "verify/attention/attention_op.h"
#include "verify/profile/profile.h"
#include "verify/step/step.h"

namespace lastbit {
namespace {

struct OpEntry {
  std::string_view name;
  const Op& (*get)();
};

constexpr OpEntry kOps[] = {
    {"mla_attention", AttentionOp},
    {"attention", AttentionOp},
    {"indexer_logits", StepOp<IndexerStep>},
    {"indexer_topk", StepOp<TopkStep>},
    {"slot_conversion", StepOp<SlotStep>},
    {"merge_states", StepOp<MergeStep>},
    {"chunked_prefill", StepOp<ChunkedPrefillStep>},
    {"cache_write", StepOp<CacheWriteStep>},
    {"projection", StepOp<ProjectionStep>},
    {"mla_layer", StepOp<LayerStep>},
    {"mla_preprocess", StepOp<PreprocessStep>},
    {"batch_metadata", StepOp<MetadataStep>},
};

// A difference from a recipe that may be wrong is no verdict on the kernel.
void WeighEvidence(const Case& source, const Profile& profile, CaseResult& result) {
  if (result.verdict != Verdict::kFail) return;
  if (const std::optional<std::string> reason = ReasonToDoubt(profile.evidence, source)) {
    result.verdict = Verdict::kError;
    result.summary += Text(", but {}", *reason);
    result.notes.emplace_back(
        "So this does not show whether the kernel is right. Judge it with `--tier tight`, or let "
        "`lastbit identify` work out its recipe.");
  } else if (!profile.evidence.library.empty()) {
    result.notes.push_back(Text("The recipe is for {}. Other versions and builds may differ.",
                                profile.evidence.library));
  }
}

}  // namespace

std::vector<std::string> OpNames() {
  std::vector<std::string> names;
  for (const OpEntry& entry : kOps) names.emplace_back(entry.name);
  return names;
}

const Op& OpNamed(std::string_view name) {
  for (const OpEntry& entry : kOps) {
    if (entry.name == name) return entry.get();
  }
  throw InputError(UnknownName("op", name, OpNames()));
}

CaseResult VerifyCase(const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution) {
  CaseResult result;
  try {
    result = OpNamed(source.OpName()).Verify(source, profile, tier, execution);
    if (tier == Tier::kExact) WeighEvidence(source, profile, result);
  } catch (const InputError& error) {
    result.summary = error.what();
  } catch (const std::bad_alloc&) {
    result.summary = "there is not enough memory to verify this case";
  }
  result.name = source.name;
  result.profile = profile.name;
  result.tier = tier;
  return result;
}

}  // namespace lastbit
