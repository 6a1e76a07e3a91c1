#include "verify/ops/attention/known_defects.h"

#include "verify/profile/profile.h"

namespace lastbit {

std::optional<std::string> KnownDefectsOf(const Recipe& recipe) {
  if (recipe.rescale != Rescaling::kExponentAdd) return std::nullopt;
  return "This profile's kernel rescales its accumulator by adding to the exponent, which has two "
         "known defects: a sum that is still zero when the maximum rises wraps round and loses "
         "what follows, and a sum above 1e10 becomes 0.";
}

void NoteKnownDefects(const Op& op, const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution, CaseResult& result) {
  if (result.verdict != Verdict::kFail || tier == Tier::kExact || !profile.recipe) return;
  const std::optional<std::string> defects = KnownDefectsOf(*profile.recipe);
  // The kernel that has them is MLA's decode.
  if (!defects || source.OpName() != Name(CacheForm::kLatent)) return;
  Profile contract_only = profile;
  contract_only.recipe.reset();
  contract_only.fp8_cache_recipe.reset();
  const auto fails = [&](const Recipe& recipe) {
    Profile replaying = contract_only;
    replaying.recipe = recipe;
    const Case replayed = op.Emulate(source, replaying, execution);
    return op.Verify(replayed, contract_only, tier, execution).verdict == Verdict::kFail;
  };
  // The device may have split the keys otherwise, and fewer splits leave more sums to wrap.
  Recipe unsplit = *profile.recipe;
  unsplit.split_plan = SplitPlan::kNone;
  for (const Recipe& recipe : {*profile.recipe, unsplit}) {
    Recipe plain = recipe;
    plain.rescale = Rescaling::kMultiply;
    try {
      if (!fails(recipe) || fails(plain)) continue;
    } catch (const InputError&) {
      return;  // A case that the recipe cannot replay keeps its verdict.
    }
    result.notes.push_back(*defects +
                           " Its replay fails this case too, and passes with a plain rescale.");
    return;
  }
}

}  // namespace lastbit
