#include "verify/profile/evidence.h"

#include <gtest/gtest.h>

#include "tests/helpers/data.h"
#include "verify/ops/registry.h"
#include "verify/profile/built_in.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

Case Capture() { return test::BundledCapture("flashinfer-fa3-bf16-ragged-p1-peaked"); }

CaseResult Exact(const Case& source, const Profile& profile) {
  return VerifyCase(source, profile, Tier::kExact, {});
}

TEST(Evidence, KnowsDevicesByName) {
  const std::pair<const char*, const char*> devices[] = {{"NVIDIA H100 80GB HBM3", "sm_90"},
                                                         {"NVIDIA A100-SXM4-80GB", "sm_80"},
                                                         {"NVIDIA A10G", "sm_86"},
                                                         {"NVIDIA RTX A4000", "sm_86"},
                                                         {"NVIDIA L40S", "sm_89"},
                                                         {"NVIDIA GB200", "sm_100"},
                                                         {"AMD Instinct MI300X", "gfx942"},
                                                         {"gfx950:sramecc+:xnack-", "gfx950"},
                                                         {"some card (sm_90a)", "sm_90"},
                                                         {"Ascend910B3", "ascend"},
                                                         {"NVIDIA H1000", ""},
                                                         {"cpu", ""}};
  for (const auto& [device, architecture] : devices) {
    EXPECT_EQ(ArchitectureOf(device), architecture) << device;
  }
}

TEST(Evidence, EveryBuiltInRecipeStatesIt) {
  for (const BuiltInProfile& entry : BuiltInProfiles()) {
    const Profile profile = LoadProfile(std::string(entry.name));
    if (!profile.recipe && !profile.indexer) continue;
    EXPECT_NE(profile.evidence.level, EvidenceLevel::kUnstated) << entry.name;
    EXPECT_NE(ArchitectureOf(profile.evidence.architecture), "") << entry.name;
    EXPECT_NE(profile.evidence.library, "") << entry.name;
  }
}

TEST(Evidence, AMismatchIsTheKernelsOnlyUnderAConfirmedRecipeForItsArchitecture) {
  Case capture = Capture();
  EXPECT_EQ(Exact(capture, LoadProfile("flashinfer-fa2")).verdict, Verdict::kFail);

  capture.metadata["device"] = "NVIDIA A100-SXM4-80GB";
  const CaseResult foreign = Exact(capture, LoadProfile("flashinfer-fa2"));
  EXPECT_EQ(foreign.verdict, Verdict::kError);
  EXPECT_NE(foreign.summary.find("another architecture, sm_80"), std::string::npos);
  EXPECT_EQ(Exact(capture, LoadProfile("flashinfer-fa3")).verdict, Verdict::kPass);

  capture.metadata["device"] = "AMD Radeon RX 7900 XTX";
  EXPECT_EQ(Exact(capture, LoadProfile("flashinfer-fa2")).verdict, Verdict::kError);

  capture.metadata["device"] = "AMD Instinct MI300X";
  const CaseResult modelled = Exact(capture, LoadProfile("aiter-a16w16-gfx942"));
  EXPECT_EQ(modelled.verdict, Verdict::kError);
  EXPECT_NE(modelled.summary.find("not confirmed on hardware"), std::string::npos);
  EXPECT_GT(modelled.differing, 0);

  const Case narrow = test::BundledCapture("cudnn-causal");
  Profile flash = LoadProfile("torch-flash");
  EXPECT_EQ(Exact(narrow, flash).verdict, Verdict::kFail);
  flash.evidence.min_queries = 200;
  EXPECT_EQ(Exact(narrow, flash).verdict, Verdict::kFail);
  flash.evidence.min_queries = 201;
  EXPECT_EQ(Exact(narrow, flash).verdict, Verdict::kError);
  flash.evidence.min_queries = 1;
  flash.evidence.query_widths = {64};
  EXPECT_EQ(Exact(narrow, flash).verdict, Verdict::kError);
}

TEST(Evidence, IsInheritedOnlyWithTheRecipe) {
  const std::string extension = "version = 1\nextends = 'aiter-a16w16-gfx942'\n";
  EXPECT_EQ(Exact(Capture(), ParseProfile(extension, "a.toml")).verdict, Verdict::kError);
  const Profile own = ParseProfile(extension + "[recipe]\ntile = 32", "a.toml");
  EXPECT_EQ(Exact(Capture(), own).verdict, Verdict::kFail);
}

TEST(Fp8CacheRecipe, FollowsChangesToTheMainOne) {
  const Profile profile =
      ParseProfile("version = 1\nextends = 'flashinfer-fa2'\n[recipe]\nexp = 'ex2'", "a.toml");
  const auto recipe_for = [&](const Case& source) {
    return RequireRecipe(profile, ResolveAttention(source, {}));
  };
  const Recipe fp8 = recipe_for(test::BundledCapture("flashinfer-fa3-fp8kv-ragged-p16-unit"));
  EXPECT_EQ(fp8.tile, 32);
  EXPECT_EQ(fp8.exp, ExpFunction::kEx2);
  EXPECT_EQ(recipe_for(Capture()).tile, 64);
}

// A capture's inputs as the profile's kernel takes them, with sinks and an empty row.
Case InputsFor(std::string_view profile) {
  Case inputs = test::BundledCapture("vllm-triton-fp8kv-ragged-p16-unit");
  for (const char* name : {"out", "lse", "kv_split_indptr", "kv_split_starts"}) {
    inputs.tensors.erase(name);
  }
  inputs.metadata.erase("num_kv_splits");
  inputs.metadata.erase("device");
  const auto convert = [&](const char* name, const Format& format, float factor) {
    std::vector<float> values = ReadFloats(inputs.Require(name), name);
    for (float& value : values) value *= factor;
    inputs.tensors[name] = TensorOfValues(format, inputs.Require(name).shape, values);
  };
  const auto has = [&](const char* part) { return profile.find(part) != std::string::npos; };
  const Format& fp8 = has("gfx942") ? kE4m3Fnuz : kE4m3;
  convert("kv_cache", has("w16") ? kBf16 : fp8, has("w16") ? 0.01F : 0.5F);
  if (has("w16")) inputs.tensors.erase("kv_scale");
  if (has("a8")) convert("q", fp8, 1);
  if (has("vllm")) inputs.tensors["sinks"] = TensorOfValues(kFp32, {16}, std::vector(16, 2.5F));
  return inputs;
}

TEST(ModelledRecipes, KeepTheirOwnContracts) {
  int profiles = 0;
  for (const BuiltInProfile& entry : BuiltInProfiles()) {
    const Profile profile = LoadProfile(std::string(entry.name));
    if (entry.name.find("aiter") == std::string::npos || !profile.recipe) continue;
    ++profiles;
    const Case emulated = OpNamed("mla_attention").Emulate(InputsFor(entry.name), profile, {});
    for (const Tier tier : {Tier::kBound, Tier::kTight, Tier::kExact}) {
      const CaseResult result = VerifyCase(emulated, profile, tier, {});
      // With no model of CDNA4, the worst case of its fp8 products is a 13-bit accumulator's.
      const bool undecided = tier == Tier::kBound && entry.name.ends_with("a8w8-gfx950");
      EXPECT_EQ(result.verdict, undecided ? Verdict::kInconclusive : Verdict::kPass)
          << CaseText(result);
    }
  }
  EXPECT_GE(profiles, 10);
}

}  // namespace
}  // namespace lastbit
