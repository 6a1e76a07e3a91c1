#include <gtest/gtest.h>

#include "emulator/case/case_file.h"
#include "tests/helpers/data.h"
#include "verify/api/identification.h"
#include "verify/api/live_identification.h"
#include "verify/identify/probe_kernel.h"
#include "verify/identify/triton_recipes.h"
#include "verify/ops/registry.h"
#include "verify/run/emulated_kernel.h"

namespace lastbit {
namespace {

Identified FromFile(const Case& capture, double effort = 0.02) {
  IdentifyOptions options;
  options.effort = effort;
  return Identify({&capture, 1}, options, std::nullopt, {2});
}

Case RecipeCapture(std::string_view name) { return LoadCase(test::RecipeCaptures(name).at(0)); }

TEST(IdentifyClaims, NamesAUnitThatTheDeviceHas) {
  // Every unit fits an empty row.
  Case capture = RecipeCapture("edge-flaggems-empty-row-nan");
  for (const auto& [device, unit] : {std::pair("NVIDIA A100-SXM4-80GB", MatrixUnit::kAmpere),
                                     {"AMD Instinct MI300X", MatrixUnit::kCdna3}}) {
    capture.metadata["device"] = device;
    EXPECT_EQ(FromFile(capture).found.recipe.matrix_unit, unit);
  }
  const Identified hopper = FromFile(RecipeCapture("good-aiter-a8w8-mma-short"));
  EXPECT_TRUE(hopper.found.IsExact()) << hopper.report;
  EXPECT_EQ(hopper.found.recipe.matrix_unit, MatrixUnit::kHopperMma);
}

TEST(IdentifyClaims, WritesNoPlanThatTheDataDoNotShow) {
  // The search starts from this kernel's own recipe, which has a plan.
  const Identified unsplit = FromFile(RecipeCapture("vllm-fa3-fp8q-head-scales"));
  EXPECT_TRUE(unsplit.found.IsExact());
  EXPECT_EQ(unsplit.found.recipe.split_plan, SplitPlan::kNone);

  // No plan that is searched has these ranges, though one of 64 keys comes close.
  Case inputs = RecipeCapture("good-aiter-a8w8-mma-short");
  inputs.tensors.erase("out");
  Profile odd;
  odd.recipe = {.tile = 128, .split_plan = SplitPlan::kChunks, .split_length = 66};
  const Identified split = FromFile(OpNamed(inputs.OpName()).Emulate(inputs, odd, {2}), 0.01);
  EXPECT_FALSE(split.found.IsExact());
  EXPECT_EQ(split.found.recipe.split_plan, SplitPlan::kNone) << split.report;
}

TEST(IdentifyClaims, StartsFromWhatTritonMakesOfFp8Products) {
  // A chained value product gets 2 of these words wrong.
  const Case capture = RecipeCapture("aiter-triton-fp8q-split");
  const AttentionProblem problem = ResolveAttention(capture, {});
  const std::vector<Sample> samples = SamplesOf(
      std::make_shared<Observation>(Observation{problem, ResolveOutputs(capture, problem), {}}));
  std::vector<Recipe> starts = TritonRecipes();
  std::erase_if(starts, [&](const Recipe& start) {
    return start.tile != 64 || Total(CompareEach(start, samples, 2)).differing > 0;
  });
  ASSERT_FALSE(starts.empty());
  for (const Recipe& start : starts) EXPECT_EQ(start.accumulation, Accumulation::kFused);
}

// The emulator as a decode kernel with only these abilities. It reports splitting batches of fewer
// than `split_below` requests.
class Stranger final : public Kernel {
 public:
  Stranger(const Profile& served, Abilities abilities, int split_below = 0)
      : emulator_(MakeEmulatedKernel(served, std::nullopt, 1)),
        variants_{std::move(abilities)},
        split_below_(split_below) {}

  const std::vector<Abilities>& Variants() const override { return variants_; }
  std::vector<CallOutcome> Run(std::span<const Case> calls, CallMode mode) override {
    std::vector<Case> own(calls.begin(), calls.end());
    for (Case& call : own) {
      if (call.Require("q").shape[0] < split_below_) call.metadata["num_kv_splits"] = "4";
    }
    return emulator_->Run(own, mode);
  }

 private:
  std::unique_ptr<Kernel> emulator_;
  std::vector<Abilities> variants_;
  int split_below_;
};

Abilities SmallPagedKernel() {
  Abilities abilities;
  abilities.op = "paged_attention";
  abilities.parameters = {"q", "k_cache", "v_cache", "block_table", "seq_lens", "sm_scale"};
  abilities.dtypes = {"bf16"};
  abilities.heads = {8};
  abilities.kv_heads = {1};
  abilities.head_dims = {32};
  abilities.page_sizes = {16, 32};
  return abilities;
}

// Of a kernel that follows the first of the Triton recipes, with these overrides.
Identified FromKernel(std::string_view overrides, int split_below = 0) {
  Profile served = ParseProfile(Text("version = 1\n[recipe]\noverride = [{}]", overrides), "a");
  served.recipe = TritonRecipes().front();
  const auto open = [&](const KernelOptions&, int) {
    return std::make_unique<Stranger>(served, SmallPagedKernel(), split_below);
  };
  Provenance provenance;
  std::vector<std::string> notes;
  const Identification found = IdentifyLive(
      "stranger", open, {},
      {.starts = TritonRecipes(), .effort = 0.02, .find_unsettled = false, .execution = {2}},
      provenance, notes);
  return {found, ReportText(found), ProfileText(found, provenance)};
}

TEST(IdentifyClaims, LearnsTheShapesThatTheProbesLacked) {
  const Identified kernel = FromKernel("{when = {page_size = 32}, tile = 32}");
  const Profile written = ParseProfile(kernel.profile, "found.toml");
  EXPECT_EQ(written.evidence.level, EvidenceLevel::kConfirmed) << kernel.report;
  EXPECT_EQ(written.overrides.size(), 1U) << kernel.profile;
  EXPECT_GT(kernel.found.suite.value().passed, 100);
}

TEST(IdentifyClaims, LearnsAnotherRecipeForTheCallsThatAKernelSplits) {
  const Identified kernel = FromKernel(
      "{when = {min_splits = 2}, tile = 32, split_plan = 'even', split_granule = 32}", 32);
  const Profile written = ParseProfile(kernel.profile, "found.toml");
  EXPECT_EQ(written.evidence.level, EvidenceLevel::kConfirmed) << kernel.report;
  EXPECT_EQ(written.overrides.size(), 1U) << kernel.profile;
}

TEST(IdentifyClaims, SaysForWhichShapesARecipeHoldsThatFailsTheSuite) {
  // The search has no polynomial exp.
  const Identified kernel = FromKernel("{when = {page_size = 32}, exp_degree = 3}");
  EXPECT_TRUE(kernel.found.FitsEveryWord());
  EXPECT_EQ(ParseProfile(kernel.profile, "found.toml").evidence.level, EvidenceLevel::kModelled);
  EXPECT_NE(kernel.report.find("holds for   page sizes 16\n"), std::string::npos) << kernel.report;
}

TEST(IdentifyClaims, ProbesAKernelOfDeepSeekV4) {
  const Profile served = LoadProfile("flashmla-sparse-decode");
  Abilities abilities;
  abilities.parameters = {"q", "kv_cache", "topk_indices", "extra_kv_cache"};
  abilities.kv_formats = {"fp8_ds_v4"};
  Stranger kernel(served, abilities);
  const Observations probes = KernelProber(kernel, served.contract.conventions).Run(0);
  const AttentionProblem& problem = probes.front()->problem;
  EXPECT_EQ(problem.packing, CachePacking::kDsV4);
  Recipe recipe = RequireRecipe(served, problem);
  EXPECT_EQ(Total(CompareEach(recipe, FirstSamples(probes), 2)).differing, 0);
  recipe.tile = 32;
  EXPECT_GT(Total(CompareEach(recipe, FirstSamples(probes), 2)).differing, 0);
}

}  // namespace
}  // namespace lastbit
