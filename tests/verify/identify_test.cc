#include "verify/identify/identify.h"

#include <gtest/gtest.h>

#include <iostream>

#include "tests/helpers/data.h"
#include "tests/helpers/hostile_case.h"
#include "tests/helpers/random_recipe.h"
#include "verify/identify/findings.h"
#include "verify/identify/probe_kernel.h"
#include "verify/ops/registry.h"
#include "verify/run/emulated_kernel.h"

namespace lastbit {
namespace {

std::shared_ptr<const Observation> Observed(const Case& source) {
  const AttentionProblem problem = ResolveAttention(source, {});
  return std::make_shared<Observation>(Observation{problem, ResolveOutputs(source, problem), {}});
}

Profile Written(const Identification& found) {
  return ParseProfile(ProfileText(found, {.origin = "a \"test\"\n\xff",
                                          .device = "NVIDIA H100",
                                          .library = "",
                                          .conventions = {}}),
                      "found.toml");
}

IdentifySettings FromScratch() { return {.execution = {2}}; }

TEST(Identify, FindsExactRecipesForRealKernelsFromScratch) {
  for (const char* name : {"cudnn-causal", "flashinfer-fa3-bf16-ragged-p1-peaked",
                           "flashmla-dense-one-request", "vllm-triton-fp8kv-ragged-p16-unit"}) {
    const Case capture = test::BundledCapture(name);
    const Identification found = IdentifyFromFiles({Observed(capture)}, FromScratch());
    EXPECT_TRUE(found.IsExact()) << name << "\n" << ReportText(found);
    EXPECT_GT(found.held_out.compared, 0);
    const Profile profile = Written(found);
    EXPECT_TRUE(profile.recipe == found.recipe);
    EXPECT_EQ(VerifyCase(capture, profile, Tier::kExact, {}).verdict, Verdict::kPass) << name;
  }
}

TEST(Identify, SaysWhatTheDataCannotSettleAndReadsThePlanOffRecordedSplits) {
  const auto unsettled = [](const Identification& found, std::string_view field) {
    return std::ranges::count(found.unsettled, field) > 0;
  };
  const Identification no_lse =
      IdentifyFromFiles({Observed(test::BundledCapture("cudnn-causal"))}, FromScratch());
  EXPECT_EQ(no_lse.recipe.tile, 128);
  EXPECT_FALSE(unsettled(no_lse, "tile"));
  EXPECT_TRUE(unsettled(no_lse, "lse_form"));

  Recipe start = *LoadProfile("flashinfer-fa3").recipe;
  start.split_plan = SplitPlan::kNone;
  const Identification split =
      IdentifyFromFiles({Observed(test::BundledCapture("flashinfer-fa3-bf16-causal-p16-unit"))},
                        {.starts = {start}, .execution = {}});
  EXPECT_TRUE(split.IsExact());
  EXPECT_NE(split.recipe.split_plan, SplitPlan::kNone);
}

TEST(Identify, GivesAnFp8CacheItsOwnRecipeOnlyIfItNeedsOne) {
  const auto identified = [](const std::string& name) {
    const Profile kernel = LoadProfile(name);
    Observations files;
    for (const char* inputs :
         {"flashinfer-fa3-fp8kv-ragged-p16-unit", "flashinfer-fa3-bf16-ragged-p1-peaked"}) {
      Case source = test::BundledCapture(inputs);
      for (const char* tensor : {"kv_split_indptr", "kv_split_starts"})
        source.tensors.erase(tensor);
      source.metadata["processor_count"] = "1";  // So that splits are longer than a tile.
      files.push_back(Observed(OpNamed("mla_attention").Emulate(source, kernel, {})));
    }
    return IdentifyFromFiles(files, {.starts = {*kernel.recipe}, .execution = {2}});
  };
  EXPECT_FALSE(identified("flashinfer-fa3").fp8_cache_recipe);
  const Identification found = identified("flashinfer-fa2");
  EXPECT_TRUE(found.IsExact());
  EXPECT_EQ(Written(found).recipe.value().tile, 64);
  EXPECT_EQ(Written(found).fp8_cache_recipe.value().tile, 32);
}

TEST(Identify, OneFlippedBitLeavesOnlyAClosestRecipeOnAnyThreadCount) {
  // The first row is searched and the last is held out.
  for (const size_t row : {0, 13}) {
    Case capture = test::BundledCapture("flashmla-dense-one-request");
    std::vector<float> out = ReadFloats(capture.Require("out"), "out");
    out[row * 512] *= 2;
    capture.tensors["out"] = TensorOfValues(kBf16, capture.Require("out").shape, out);
    IdentifySettings settings{
        .starts = {*LoadProfile("flashmla-dense").recipe}, .effort = 0.005, .execution = {1}};
    const Identification found = IdentifyFromFiles({Observed(capture)}, settings);
    EXPECT_FALSE(found.IsExact());
    EXPECT_EQ(found.searched.differing, 1);
    EXPECT_EQ(found.held_out.differing, row == 0 ? 0 : 1);
    EXPECT_EQ(Written(found).evidence.level, EvidenceLevel::kModelled);
    settings.execution.threads = 3;
    EXPECT_TRUE(IdentifyFromFiles({Observed(capture)}, settings).recipe == found.recipe);
  }
}

TEST(Identify, AProfileHoldsOnlyForTheWidthsObserved) {
  const Identification found =
      IdentifyFromFiles({Observed(test::BundledCapture("cudnn-causal"))}, FromScratch());
  EXPECT_EQ(Written(found).evidence.query_widths, std::vector{192});
}

TEST(Identify, AFitWithNothingHeldOutIsOnlyModelled) {
  Random random(1);
  test::HostileShape shape = test::RandomShape(random);
  shape.query_format = shape.cache_format = kBf16;
  shape.heads = shape.tokens = 1;
  shape.lengths = {20};
  const Case inputs = test::HostileCase(shape, random);
  const AttentionProblem problem = ResolveAttention(inputs, {});
  const Case served = WithOutputs(inputs, problem, Replay(problem, Recipe(), {1}));
  const Identification found = IdentifyFromFiles({Observed(served)}, FromScratch());
  EXPECT_TRUE(found.FitsEveryWord());
  EXPECT_FALSE(found.IsExact());
  EXPECT_EQ(Written(found).evidence.level, EvidenceLevel::kModelled);
  EXPECT_NE(ReportText(found).find("no word was held out"), std::string::npos);
}

// A million outputs of bf16 calls of kinds that no probe has: causal, sparse, with other head
// counts and page sizes, and with hostile values.
std::vector<Case> OtherInputs() {
  Random random(1);
  std::vector<Case> cases;
  for (int64_t words = 0; words < 1'000'000;) {
    test::HostileShape shape = test::RandomShape(random);
    shape.query_format = shape.cache_format = kBf16;
    shape.value_width = 512;
    cases.push_back(test::HostileCase(shape, random));
    words += ResolveAttention(cases.back(), {}).Rows() * shape.value_width;
  }
  return cases;
}

std::vector<Sample> Served(const std::vector<Case>& cases, const Recipe& truth) {
  std::vector<Sample> samples;
  for (const Case& inputs : cases) {
    const AttentionProblem problem = ResolveAttention(inputs, {});
    const Case served = WithOutputs(inputs, problem, Replay(problem, truth, {2}));
    std::ranges::copy(SamplesOf(Observed(served)), std::back_inserter(samples));
  }
  return samples;
}

// Names each field whose found value alone changes the true recipe's results.
void PrintWrongFields(const Recipe& truth, const Recipe& found, std::vector<Sample> samples) {
  const std::vector<Mismatch> mismatches = CompareEach(found, samples, 2);
  size_t index = 0;
  std::erase_if(samples, [&](const Sample&) { return mismatches[index++].differing == 0; });
  ForEachField(found, [&]<typename T>(std::string_view key, const T& value) {
    Recipe changed = truth;
    ForEachField(changed, [&]<typename U>(std::string_view other, U& field) {
      if constexpr (std::is_same_v<T, U>) field = key == other ? value : field;
    });
    if (changed == truth || !test::RefusalOf([&] { Validate(changed); }).empty()) return;
    if (Total(CompareEach(changed, samples, 2)).differing > 0)
      std::cout << "  wrong: " << key << "\n";
  });
}

// LASTBIT_IDENTIFY_RECIPES=100 makes this the long check.
TEST(Identify, RecoversRandomRecipesServedAsLiveKernels) {
  const int64_t count = test::Setting("LASTBIT_IDENTIFY_RECIPES", 3);
  const int64_t first = test::Setting("LASTBIT_IDENTIFY_SEED", 1);
  const std::vector<Case> other_inputs = OtherInputs();
  int recovered = 0;
  for (int64_t seed = first; seed < first + count; ++seed) {
    Random random(seed);
    Profile served;
    const Recipe truth = served.recipe.emplace(RandomRecipe(random));
    const std::unique_ptr<Kernel> kernel = MakeEmulatedKernel(served, std::nullopt, 2);
    KernelProber prober(*kernel, {});
    const Identification found = IdentifyFromProbes([&](int round) { return prober.Run(round); },
                                                    {.find_unsettled = false, .execution = {2}});
    const std::vector<Sample> others = Served(other_inputs, truth);
    const Mismatch other = Total(CompareEach(found.recipe, others, 2));
    if (other.differing > 0) PrintWrongFields(truth, found.recipe, others);
    recovered += found.IsExact() && other.differing == 0 ? 1 : 0;
    std::cout << Text("recipe {}: {} on the probes; {} of {} other words differ\n", seed,
                      found.IsExact() ? "exact" : "NOT exact", other.differing, other.compared)
              << std::flush;
  }
  std::cout << Text("recovered {} of {}\n", recovered, count);
  EXPECT_GE(recovered * 100, count * 95);
}

}  // namespace
}  // namespace lastbit
