// A kernel that keeps its contract never fails. LASTBIT_TRIALS sets the number of trials.
#include <gtest/gtest.h>

#include <iostream>

#include "emulator/attention/replay.h"
#include "tests/helpers/data.h"
#include "tests/helpers/hostile_case.h"
#include "tests/helpers/other_storage.h"
#include "tests/helpers/random_recipe.h"
#include "tests/helpers/random_rules.h"
#include "verify/ops/registry.h"
#include "verify/profile/narrowest_contract.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

// Splits at random places, recorded in the case so that both the replay and the budget use them.
void RecordRandomSplits(Case& source, Random& random) {
  std::vector<int64_t> offsets = {0};
  std::vector<int64_t> starts;
  for (const Request& request : ResolveAttention(source, {}).requests) {
    const int64_t step = std::max<int64_t>(request.length / random.Pick({1, 2, 7, 30}), 1);
    for (int64_t start = 0; start < std::max<int64_t>(request.length, 1); start += step) {
      starts.push_back(start);
    }
    offsets.push_back(std::ssize(starts));
  }
  source.tensors["kv_split_indptr"] = TensorOfIntegers({std::ssize(offsets)}, offsets);
  source.tensors["kv_split_starts"] = TensorOfIntegers({std::ssize(starts)}, starts);
}

// A kernel may take any tanh, and any origin for ALiBi that its contract lists.
Case RuledCase(Random& random, Conventions& conventions) {
  test::HostileShape shape = test::RandomShape(random);
  if (shape.lengths.front() <= 300 && shape.heads <= 5) shape.tokens = random.Pick({1, 3, 9});
  Case source = test::HostileCase(shape, random);
  if (random.Chance(0.3)) source = test::WithOtherStorage(std::move(source), random);
  test::AddRandomRules(source, random);
  conventions.alibi_origins = {random.Pick(AllOf<AlibiOrigin>())};
  return source;
}

void RunSoundnessTrials(bool with_rules, bool other_storage = false, bool habits = false) {
  const int64_t first = test::Setting("LASTBIT_FIRST_TRIAL", 0);
  const int64_t trials = test::Setting("LASTBIT_TRIALS", other_storage ? 60
                                                         : with_rules  ? 120
                                                                       : 300);
  int64_t decided = 0;
  std::array<double, 2> worst = {};
  for (int64_t trial = first; trial < first + trials; ++trial) {
    Random random(trial, with_rules ? "rules" : "soundness");
    Conventions conventions;
    Case source = with_rules ? RuledCase(random, conventions)
                             : test::HostileCase(test::RandomShape(random), random);
    if (other_storage) source = test::WithOtherStorage(std::move(source), random);
    Recipe recipe = RandomRecipe(random);
    if (with_rules) recipe.tanh = random.Pick(AllOf<TanhFunction>());
    const bool records_splits = random.Chance(0.3);
    if (records_splits) RecordRandomSplits(source, random);
    if (recipe.partial_type == ValueType::kFp32 && recipe.normalized_partials && records_splits &&
        random.Chance(0.5)) {
      recipe.merge = Merge::kPairwise;
    }
    if (habits) {
      DrawLibraryHabits(random, recipe);
    } else if (random.Chance(0.25)) {
      DrawShortcuts(random, recipe);
    }
    const bool has_fp8_instruction =
        recipe.matrix_unit != MatrixUnit::kAmpere && recipe.matrix_unit != MatrixUnit::kCdna2;
    if (source.Require("q").dtype == DType::kE4m3 && !has_fp8_instruction) {
      recipe.matrix_unit = MatrixUnit::kHopperWgmma;
    }

    const AttentionProblem problem = ResolveAttention(source, conventions);
    const Case replayed = WithOutputs(source, problem, Replay(problem, recipe, {}));
    // `generic` has slack that could hide a missing term.
    const Contract narrowest = NarrowestContract(recipe, records_splits);
    const Contract generic = GenericContractFor(recipe);
    for (const auto& [tier, contract] :
         {std::pair(Tier::kTight, generic), std::pair(Tier::kTight, narrowest),
          std::pair(Tier::kBound, random.Chance(0.5) ? generic : narrowest)}) {
      Profile profile;
      profile.contract = contract;
      profile.contract.conventions = conventions;
      const CaseResult result = VerifyCase(replayed, profile, tier, {});
      EXPECT_TRUE(result.verdict == Verdict::kPass || result.verdict == Verdict::kInconclusive)
          << "trial " << trial << (contract.min_tile == 1 ? ", generic" : ", narrowest") << "\n"
          << CaseText(result);
      decided += result.verdict == Verdict::kPass ? 1 : 0;
      double& tier_worst = worst[tier == Tier::kTight ? 1 : 0];
      tier_worst = std::max(tier_worst, result.worst_ratio);
    }
  }
  std::cout << Text("{} of {} verdicts decided; worst ratio {:.3f} (bound), {:.3f} (tight)\n",
                    decided, 3 * trials, worst[0], worst[1]);
  // A budget that called everything inconclusive would be sound too.
  EXPECT_GT(decided, 3 * trials * 8 / 10);
}

TEST(Soundness, RandomRecipesOnHostileInputsStayWithinBothBudgets) { RunSoundnessTrials(false); }

TEST(Soundness, SoTheyDoUnderRandomRulesForVisibilityAndScores) { RunSoundnessTrials(true); }

TEST(Soundness, HoldsForTheHabitsOfLibraries) { RunSoundnessTrials(true, false, true); }

TEST(Soundness, SoTheyDoWithKvHeadsSeparateValuesAndEachFormOfScale) {
  RunSoundnessTrials(false, true);
}

}  // namespace
}  // namespace lastbit
