#include "verify/ops/registry.h"

#include <new>

#include "emulator/case/case_file.h"
#include "emulator/case/lse_layout.h"
#include "verify/engine/field_check.h"
#include "verify/engine/step.h"
#include "verify/ops/attention/attention_op.h"
#include "verify/ops/attention/known_defects.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

struct OpEntry {
  std::string_view name;
  const Op& (*get)();
};

template <CacheForm kForm>
const Op& AttentionOf() {
  return AttentionOp(kForm);
}

constexpr OpEntry kOps[] = {
    {Name(CacheForm::kLatent), AttentionOf<CacheForm::kLatent>},
    {Name(CacheForm::kExpanded), AttentionOf<CacheForm::kExpanded>},
    {Name(CacheForm::kPaged), AttentionOf<CacheForm::kPaged>},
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

// The documented layout decides the verdict, but the user should know if the other would pass.
void NoteOtherLseLayout(const Case& source, const Profile& profile, Tier tier,
                        const Execution& execution, CaseResult& result) {
  if (result.verdict != Verdict::kFail) return;
  const std::optional<Case> other = WithOtherLseLayout(source);
  try {
    if (!other || OpNamed(source.OpName()).Verify(*other, profile, tier, execution).verdict ==
                      Verdict::kFail) {
      return;
    }
  } catch (const InputError&) {
    return;  // Read the other way, a part that was empty is in use.
  }
  result.notes.emplace_back(
      "With as many tokens as heads, the LSE's shape does not show its layout. Transposed, it "
      "explains this failure. If the kernel means it so, set metadata 'lse_layout': "
      "'heads-tokens' for [H,T] and [B,H,s_q], or 'tokens-heads' for [T,H] and [B,s_q,H].");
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

std::vector<std::string> CheckFields(const Case& source) {
  return CheckFields(OpNamed(source.OpName()).Fields(), source);
}

Case WithVersion(Case source) {
  int version = 1;
  try {
    const Op& op = OpNamed(source.OpName());
    version = op.VersionOf(source);
    for (const Field& field : op.Fields()) {
      if (field.version > version && UsesField(field, source)) version = field.version;
    }
  } catch (const InputError&) {
    version = kLatestCaseVersion;  // Even a case that is not valid may be saved.
  }
  source.metadata["version"] = std::to_string(version);
  return source;
}

CaseResult VerifyCase(const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution) {
  CaseResult result;
  std::vector<std::string> unread;
  try {
    unread = CheckFields(source);
    result = OpNamed(source.OpName()).Verify(source, profile, tier, execution);
    NoteOtherLseLayout(source, profile, tier, execution.Unwatched(), result);
    NoteKnownDefects(OpNamed(source.OpName()), source, profile, tier, execution.Unwatched(),
                     result);
    if (tier == Tier::kExact) WeighEvidence(source, profile, result);
    RequireUnchanged(source);
  } catch (const InputError& error) {
    result = {};
    result.summary = error.what();
  } catch (const std::bad_alloc&) {
    result = {};
    result.summary = "there is not enough memory to verify this case";
  }
  result.notes.insert(result.notes.end(), unread.begin(), unread.end());
  result.name = source.name;
  result.profile = profile.name;
  result.tier = tier;
  return result;
}

const CallingConvention& ConventionOf(std::string_view op) {
  const CallingConvention* convention = OpNamed(op).LiveConvention();
  if (convention == nullptr) Refuse("the op '{}' can be verified from case files only", op);
  return *convention;
}

}  // namespace lastbit
