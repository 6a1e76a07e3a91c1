// The recipes of AMD's and Ascend's kernels, against what their sources say. None has run on a
// device.
#include <gtest/gtest.h>

#include <cmath>

#include "emulator/attention/exponent_rescale.h"
#include "emulator/case/arrays.h"
#include "verify/engine/step.h"
#include "verify/ops/catalogue.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

// One request of one head. Key j has the score `scores[j]`, and 512 values from `value(j, dim)`.
template <typename Value>
Case OneRow(const std::vector<float>& scores, const Value& value) {
  const int64_t length = std::ssize(scores);
  std::vector<float> keys(length * 576);
  for (int64_t key = 0; key < length; ++key) {
    for (int dim = 0; dim < 512; ++dim) keys[key * 576 + dim] = value(key, dim);
    keys[key * 576 + 512] = scores[key];
  }
  std::vector<float> q(576);
  q[512] = 1;
  Case made;
  made.metadata["sm_scale"] = "1";
  made.tensors = {{"q", TensorOfValues(kBf16, {1, 1, 576}, q)},
                  {"kv_cache", TensorOfValues(kBf16, {1, length, 576}, keys)},
                  {"block_table", TensorOfIntegers({1, 1}, std::array{int64_t{0}})},
                  {"seq_lens", ListOf({length})}};
  return made;
}

CaseResult ReplayJudged(const Case& inputs, const Profile& replayed, const Profile& judging) {
  return VerifyCase(OpNamed("mla_attention").Emulate(inputs, replayed, {}), judging, Tier::kTight,
                    {});
}

Case SuiteCall(const std::string& id, const Profile& profile) {
  for (const Abilities& variant : FaultModelOf("mla_attention").Variants()) {
    for (const Trial& trial :
         OpNamed("mla_attention").Suite(variant, profile, SuiteSize::kQuick, 0)) {
      if (trial.id == id) return trial.make().at(0);
    }
  }
  Refuse("there is no trial {}", id);
}

TEST(Aiter, ATruncatingMergePassesOnlyOnGfx942) {
  for (const std::string kind : {"aiter-a16w16", "aiter-a16w16-persistent", "aiter-a16w8",
                                 "aiter-a8w8", "vllm-aiter-a16w16", "vllm-aiter-a8w8"}) {
    const Profile profile = LoadProfile(kind + "-gfx942");
    const Case inputs = SuiteCall(kind.ends_with("a8w8")  ? "witness-e4m3fn"
                                  : kind.ends_with("6w8") ? "witness-bf16-e4m3fn"
                                                          : "witness-bf16",
                                  profile);
    Profile truncating = profile;
    truncating.recipe.value().merge_rounding = Rounding::kTowardZero;
    const CaseResult result = ReplayJudged(inputs, truncating, profile);
    EXPECT_EQ(result.verdict, Verdict::kPass) << kind << CaseText(result);
    if (kind.starts_with("vllm") || kind == "aiter-a16w16") continue;  // These are in split mode.
    EXPECT_TRUE(profile.recipe == truncating.recipe) << kind;
    if (kind.ends_with("a8w8")) continue;  // The rounding of fp8 weights hides it.
    Profile rounding = LoadProfile(kind + "-gfx950");
    rounding.contract.units = profile.contract.units;
    EXPECT_EQ(ReplayJudged(inputs, profile, rounding).verdict, Verdict::kFail) << kind;
  }
}

TEST(Aiter, RecipesHaveWhatTheCodeObjectsShow) {
  const Recipe split = RequireRecipe(LoadProfile("aiter-a16w16-gfx950"));
  const Recipe fp8 = RequireRecipe(LoadProfile("aiter-a8w8-gfx942"));
  EXPECT_EQ(split.sum_update, SumUpdate::kUnfused);
  EXPECT_EQ(split.output_rounding, Rounding::kNearestEven);
  EXPECT_EQ(fp8.tile, 64);
  EXPECT_EQ(fp8.sum_group / fp8.sum_lanes, 4);
  EXPECT_EQ(fp8.split_plan, SplitPlan::kPacked);
}

// The units of O are 2^-n times the factor's own rounding, which the add follows to first order.
TEST(Ascend, AddingToTheBitsIsNearlyTheProductWithTheRescaleFactor) {
  Random random(0, "exponent");
  std::array<int, kTileRows> reached;
  reached.fill(1);
  for (int trial = 0; trial < 1000; ++trial) {
    const auto first = static_cast<float>(random.Uniform(-50, 50));
    const auto second = first + static_cast<float>(random.Uniform(0, 15));
    ExponentRescaler rescaler;
    const ExponentStep before = rescaler.Advance(AllLanes(first), 1, reached, kBf16);
    const ExponentStep after = rescaler.Advance(AllLanes(second), 1, reached, kBf16);
    EXPECT_EQ(before.addend[0], 0);
    EXPECT_NEAR(after.weight_factor[0], 1.06, 0.36);
    const auto sum = static_cast<float>(random.Uniform(-9, 9));
    Lanes out = AllLanes(sum);
    after.AddToBits(out);
    const double right =
        sum * std::exp(double{first} - second) * after.weight_factor[0] / before.weight_factor[0];
    EXPECT_NEAR(out[0] / right, 1, 0x1p-8);
  }
}

TEST(Ascend, ItsTwoDefectsFailWithANoteAndNothingElseDoes) {
  const Profile ascend = LoadProfile("ascend");
  EXPECT_EQ(ascend.contract.output_roundings, Contract().output_roundings);
  std::vector<float> rising(1536);
  for (size_t key = 0; key < rising.size(); ++key)
    rising[key] = static_cast<float>(key >> 9) * 1.25F;
  const auto judged = [&](const auto& value) {
    Case inputs = OneRow(rising, value);
    inputs.metadata["processor_count"] = "1";
    return ReplayJudged(inputs, ascend, ascend);
  };
  const auto varied = [](int64_t key, int dim) { return static_cast<float>((key + dim) % 7 + 1); };
  const auto large = [&](int64_t key, int dim) { return 1e8F * varied(key, dim); };
  const CaseResult usual = judged(varied);
  EXPECT_EQ(usual.verdict, Verdict::kPass) << CaseText(usual);
  for (const CaseResult& result :
       {judged([&](int64_t key, int dim) { return key < 512 ? 0 : varied(key, dim); }),
        judged(large)}) {
    EXPECT_EQ(result.verdict, Verdict::kFail);
    EXPECT_NE(CaseText(result).find("known defects"), std::string::npos) << CaseText(result);
    EXPECT_FALSE(result.known_defect.empty());
  }

  // Another mistake, in a call that also meets a defect.
  Case both = OneRow(rising, large);
  both.tensors["out"] = TensorOfValues(kBf16, {1, 1, 512}, std::vector<float>(512, -1e9F));
  const CaseResult worse = VerifyCase(both, ascend, Tier::kTight, {});
  EXPECT_NE(CaseText(worse).find("known defects"), std::string::npos);
  EXPECT_EQ(worse.known_defect, "");

  Case other = OpNamed("mla_attention").Emulate(OneRow(rising, varied), ascend, {});
  other.tensors["out"] = TensorOfValues(kBf16, {1, 1, 512}, std::vector<float>(512));
  const CaseResult unrelated = VerifyCase(other, ascend, Tier::kTight, {});
  EXPECT_EQ(unrelated.verdict, Verdict::kFail);
  EXPECT_EQ(CaseText(unrelated).find("known defects"), std::string::npos);
}

TEST(Ascend, ThePreprocessReadsWeightsInTheirNzLayout) {
  const Op& op = OpNamed("mla_preprocess");
  const Profile profile = LoadProfile("ascend");
  const Abilities variant = FaultModelOf("mla_preprocess").Variants().at(0);
  Case call =
      op.Emulate(op.Suite(variant, profile, SuiteSize::kQuick, 0).at(0).make().at(0), profile, {});
  for (const char* name : {"down_weight", "up_weight"}) {
    const Tensor plain = call.Require(name);
    const int64_t outputs = plain.shape[0];
    const int64_t inputs = plain.shape[1];
    std::vector<std::byte> moved(plain.Size());
    for (int64_t i = 0; i < plain.Size(); ++i) {
      moved[i % inputs / 32 * outputs * 32 + i / inputs * 32 + i % 32] = plain.data[i];
    }
    call.tensors[name] = TensorOfBytes(DType::kI8, {1, inputs / 32, outputs, 32}, moved);
  }
  const CaseResult result = VerifyCase(call, profile, Tier::kTight, {});
  EXPECT_EQ(result.verdict, Verdict::kPass) << CaseText(result);
}

}  // namespace
}  // namespace lastbit
