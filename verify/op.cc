#include "verify/op.h"

#include <new>

#include "verify/attention/attention_op.h"
#include "verify/indexer/indexer_op.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

struct OpEntry {
  std::string_view name;
  const Op& (*get)();
};

constexpr OpEntry kOps[] = {
    {"mla_attention", AttentionOp},
    {"attention", AttentionOp},
    {"indexer_logits", IndexerOp},
};

}  // namespace

const Op& OpNamed(std::string_view name) {
  std::vector<std::string> known;
  for (const OpEntry& entry : kOps) {
    if (entry.name == name) return entry.get();
    known.emplace_back(entry.name);
  }
  throw InputError(UnknownName("op", name, known));
}

CaseResult VerifyCase(const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution) {
  CaseResult result;
  try {
    result = OpNamed(source.OpName()).Verify(source, profile, tier, execution);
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
