// Real GPU outputs, and the smallest changes to them that must be noticed.
#include <gtest/gtest.h>

#include <cmath>

#include "emulator/attention/split_plan.h"
#include "emulator/case/case_file.h"
#include "tests/helpers/data.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

std::vector<Case> AttentionCaptures() {
  std::vector<Case> captures;
  for (const std::string& path : test::Captures()) {
    Case capture = LoadCase(path);
    if (capture.OpName().ends_with("attention")) captures.push_back(std::move(capture));
  }
  EXPECT_GE(captures.size(), 6U);
  return captures;
}

Case WithZeroOutput(Case source) {
  const Tensor& out = source.Require("out");
  source.tensors["out"] =
      TensorOfValues(*FormatOf(out.dtype), out.shape, std::vector<float>(out.Size()));
  return source;
}

bool HasNanOutput(const Case& source) {
  const std::vector<float> out = ReadFloats(source.Require("out"), "out");
  return std::any_of(out.begin(), out.end(), [](float x) { return std::isnan(x); });
}

TEST(Captures, PassUnderTheirOwnProfileAndGenericAndFailAsZeros) {
  for (const Case& capture : AttentionCaptures()) {
    for (const Profile& profile : {ProfileFor(capture, {}), LoadProfile("generic")}) {
      // `generic` allows fp8 queries a 13-bit accumulator, which leaves a long row inconclusive.
      if (profile.name == "generic" && capture.Find("q_scale") != nullptr) continue;
      for (const Tier tier : {Tier::kBound, Tier::kTight}) {
        const CaseResult result = VerifyCase(capture, profile, tier, {2});
        const bool breaks_contract = HasNanOutput(capture) && !profile.contract.empty_rows_nan;
        EXPECT_EQ(result.verdict, breaks_contract ? Verdict::kFail : Verdict::kPass)
            << CaseText(result);
        const CaseResult zeros = VerifyCase(WithZeroOutput(capture), profile, tier, {2});
        EXPECT_EQ(zeros.verdict, Verdict::kFail) << CaseText(zeros);
      }
    }
  }
}

TEST(Captures, NanInAnEmptyRowIsANoteUnderTritonsOwnProfile) {
  const Case capture = test::BundledCapture("vllm-triton-fp8kv-ragged-p16-unit");
  const CaseResult result = VerifyCase(capture, ProfileFor(capture, {}), Tier::kBound, {});
  EXPECT_EQ(result.verdict, Verdict::kPass);
  EXPECT_NE(CaseText(result).find("NaN into 16 empty rows"), std::string::npos) << CaseText(result);
}

TEST(Captures, GenericFindsTheFormOfDequantisation) {
  const Case capture = test::BundledCapture("flashinfer-fa3-fp8kv-ragged-p16-unit");
  Profile profile = LoadProfile("generic");
  EXPECT_EQ(VerifyCase(capture, profile, Tier::kBound, {}).dequantization, "rounded-scale");
  profile.contract.dequantization = {Dequantization::kExact};
  EXPECT_EQ(VerifyCase(capture, profile, Tier::kBound, {}).verdict, Verdict::kFail);
}

// The captures of PyTorch's back ends name no profile.
Profile OwnProfile(const Case& capture) {
  for (const std::string name : {"torch-flash", "torch-efficient"}) {
    if (capture.name.starts_with(name)) return LoadProfile(name);
  }
  return capture.name.starts_with("cudnn") ? LoadProfile("torch-cudnn") : ProfileFor(capture, {});
}

TEST(Captures, ThePlannersReproduceTheRecordedSplits) {
  int planned = 0;
  for (const Case& capture : AttentionCaptures()) {
    // A note marks the first requests of a larger batch.
    if (capture.String("note") || capture.Find("kv_split_starts") == nullptr) continue;
    AttentionProblem problem = ResolveAttention(capture, {});
    const Profile profile = OwnProfile(capture);
    const Recipe recipe = RequireRecipe(profile, problem);
    const auto recorded = PlanSplits(problem, recipe);
    for (Request& request : problem.requests) request.split_starts.clear();
    EXPECT_TRUE(PlanSplits(problem, recipe) == recorded) << capture.name;
    ++planned;
  }
  EXPECT_GE(planned, 5);
}

TEST(Captures, AreExactAndOneFlippedBitIsNot) {
  for (const Case& capture : AttentionCaptures()) {
    const Profile profile = OwnProfile(capture);
    const CaseResult result = VerifyCase(capture, profile, Tier::kExact, {2});
    EXPECT_EQ(result.verdict, Verdict::kPass) << CaseText(result);
    const Tensor* lse = capture.Find("lse");
    EXPECT_EQ(result.compared, capture.Require("out").Size() + (lse ? lse->Size() : 0));

    for (const char* name : {"out", "lse"}) {
      if (capture.Find(name) == nullptr) continue;
      Case flipped = capture;
      const Tensor& tensor = capture.Require(name);
      std::vector bytes(tensor.data, tensor.data + tensor.Size() * ElementSize(tensor.dtype));
      bytes[bytes.size() - ElementSize(tensor.dtype)] ^= std::byte{1};
      flipped.tensors[name] = TensorOfBytes(tensor.dtype, tensor.shape, bytes);
      const CaseResult changed = VerifyCase(flipped, profile, Tier::kExact, {2});
      EXPECT_EQ(changed.verdict, Verdict::kFail) << CaseText(changed);
      EXPECT_EQ(changed.differing, 1);
    }
  }
}

}  // namespace
}  // namespace lastbit
