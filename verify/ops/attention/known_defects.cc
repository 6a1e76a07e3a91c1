#include "verify/ops/attention/known_defects.h"

#include <algorithm>
#include <cmath>

#include "emulator/attention/resolve.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr std::string_view kDefects =
    "a sum that is still zero when the maximum rises wraps round and loses what follows, and a sum "
    "above 1e10 becomes 0";

bool FailAlike(const CaseResult& one, const CaseResult& other) {
  constexpr double kLeeway = 0.05;  // For the last bits, in which a model differs from its device.
  const auto fails = [](float ratio) { return ratio > 1; };
  return std::fabs(one.worst_ratio / other.worst_ratio - 1) <= kLeeway &&
         std::ranges::equal(one.row_ratios, other.row_ratios, {}, fails, fails);
}

}  // namespace

std::optional<std::string> KnownDefectsOf(const Recipe& recipe) {
  if (recipe.rescale != Rescaling::kExponentAdd) return std::nullopt;
  return Text(
      "This profile's kernel rescales its accumulator by adding to the exponent, which has two "
      "known defects: {}.",
      kDefects);
}

void NoteKnownDefects(const Op& op, const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution, CaseResult& result) {
  if (result.verdict != Verdict::kFail || tier == Tier::kExact || !profile.recipe) return;
  // The kernel that has them is MLA's decode.
  if (source.OpName() != Name(CacheForm::kLatent)) return;
  const Recipe own = RequireRecipe(profile, ResolveAttention(source, profile.contract.conventions));
  const std::optional<std::string> defects = KnownDefectsOf(own);
  if (!defects) return;
  Profile contract_only = profile;
  contract_only.recipe.reset();
  contract_only.fp8_cache_recipe.reset();
  contract_only.overrides.clear();
  const auto judged = [&](const Recipe& recipe) {
    Profile replaying = contract_only;
    replaying.recipe = recipe;
    const Case replayed = op.Emulate(source, replaying, execution);
    return op.Verify(replayed, contract_only, tier, execution);
  };
  // The device may have split the keys otherwise, and fewer splits leave more sums to wrap.
  Recipe unsplit = own;
  unsplit.split_plan = SplitPlan::kNone;
  for (const Recipe& recipe : {own, unsplit}) {
    Recipe plain = recipe;
    plain.rescale = Rescaling::kMultiply;
    try {
      const CaseResult replay = judged(recipe);
      if (replay.verdict != Verdict::kFail || judged(plain).verdict == Verdict::kFail) continue;
      if (FailAlike(result, replay)) {
        result.known_defect =
            Text("The rows are wrong by the known defects of this kernel's rescale: {}", kDefects);
      }
    } catch (const InputError&) {
      return;  // A case that the recipe cannot replay keeps its verdict.
    }
    result.notes.push_back(*defects +
                           " Its replay fails this case too, and passes with a plain rescale.");
    return;
  }
}

}  // namespace lastbit
