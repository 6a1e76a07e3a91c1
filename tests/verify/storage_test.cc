// Separate caches, fp8 scales and outputs, and DeepSeek V4's caches.
#include <gtest/gtest.h>

#include "emulator/case/case_file.h"
#include "tests/helpers/data.h"
#include "tests/helpers/small_cases.h"
#include "verify/ops/attention/budget/formulas/element_tests.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

Case SmallStorage(std::string_view name) {
  const std::vector<Case> cases = test::SmallCases();
  return *std::ranges::find(cases, name, &Case::name);
}

Case WithTimes(Case source, const std::string& name, float factor) {
  std::vector<float> values = ReadFloats(source.Require(name), name);
  for (float& value : values) value *= factor;
  source.tensors[name] = TensorOfValues(kFp32, source.Require(name).shape, values);
  return source;
}

Verdict TightVerdict(const Case& source) {
  return VerifyCase(source, LoadProfile("generic"), Tier::kTight, {2}).verdict;
}

TEST(Storage, CapturesPassWithNoProfileAndFailWithAValueScaleFivePercentOff) {
  int scaled = 0;
  for (const std::string& path : test::VariantCaptures()) {
    const Case capture = LoadCase(path);
    if (capture.name.starts_with("bug-")) continue;
    for (const Tier tier : {Tier::kBound, Tier::kTight}) {
      const CaseResult result = VerifyCase(capture, LoadProfile("generic"), tier, {2});
      // At its worst, a 13-bit sum of 2300 fp8 products may lose more than the output holds.
      const bool blind = tier == Tier::kBound && capture.name == "vllm-fa3-fp8q-long";
      EXPECT_EQ(result.verdict, blind ? Verdict::kInconclusive : Verdict::kPass)
          << CaseText(result);
    }
    if (capture.Find("v_scale") == nullptr) continue;
    ++scaled;
    for (const float factor : {0.95F, 1.05F}) {
      EXPECT_EQ(TightVerdict(WithTimes(capture, "v_scale", factor)), Verdict::kFail)
          << capture.name << " times " << factor;
    }
  }
  EXPECT_GE(scaled, 2);
}

TEST(Storage, AV4CaptureFailsWithoutTheLastKeyOfEitherList) {
  const Case capture = LoadCase(test::VariantCaptures("flashmla-v4-page2").at(0));
  for (const char* name : {"topk_length", "extra_topk_length"}) {
    std::vector<int64_t> lengths = ReadIntegers(capture.Require(name), name);
    for (int64_t& length : lengths) length = std::max<int64_t>(length - 1, 0);
    Case shorter = capture;
    shorter.tensors[name] = TensorOfIntegers({std::ssize(lengths)}, lengths);
    EXPECT_EQ(TightVerdict(shorter), Verdict::kFail) << name;
  }
}

TEST(Storage, ABadValueIsRefusedWithItsFieldAndCause) {
  const auto floats = [](const Shape& shape, float value, const Format& format = kFp32) {
    int64_t size = 1;
    for (const int64_t extent : shape) size *= extent;
    return TensorOfValues(format, shape, std::vector<float>(size, value));
  };
  const auto integers = [](const Shape& shape, const std::vector<int64_t>& values) {
    return TensorOfIntegers(shape, values);
  };
  struct Slip {
    const char* small;
    const char* name;
    std::optional<Tensor> tensor;
    const char* message;
  };
  const std::vector<Slip> slips = {
      {"separate", "k_cache", floats({4, 4, 2, 32}, 1), "'k_cache' has 2 KV heads, which do not"},
      {"separate", "k_cache", floats({4, 4, 32}, 1), "page_size, KV heads, width]"},
      {"separate", "k_cache", floats({4, 4, 3, 16}, 1), "a key in 'k_cache' has 16"},
      {"separate", "v_cache", floats({4, 2, 3, 32}, 1), "like 'k_cache'"},
      {"separate", "v_cache", std::nullopt, "'v_cache' is missing"},
      {"separate", "block_table", std::nullopt, "'block_table' is missing"},
      {"separate", "topk_indices", integers({4, 1}, {1, 2, 3, 4}), "takes no 'topk_indices'"},
      {"separate-fp8", "k_scale", floats({2}, 1), "[1], [3] or [4, 4, 3]"},
      {"separate-fp8", "k_scale", floats({3}, NAN), "'k_scale' holds"},
      {"separate-fp8", "v_scale", floats({4, 4, 3}, NAN), "'v_cache' holds NaN (once scaled)"},
      {"separate-fp8", "q_scale", floats({2}, 1), "'q_scale' has shape [2]"},
      {"separate-fp8", "out_scale", floats({1}, -2), "'out_scale' holds -2, but must be positive"},
      {"separate-fp8", "out_scale", floats({2}, 1), "'out_scale' has shape [2]"},
      {"separate-fp8", "out", floats({4, 3, 32}, 1, kBf16), "'out_scale' is for an fp8 output"},
      {"paged", "kv_cache", floats({4, 4, 2, 32}, 1), "a divisor of 3 heads"},
      {"v4", "kv_cache", floats({4, 4, 576}, 1, kE4m3), "fp8_ds_v4 needs 584 bytes a key"},
      {"v4", "extra_kv_cache", floats({4, 2, 512}, 1, kBf16), "like those of 'kv_cache'"},
      {"v4", "extra_kv_cache", std::nullopt, "'extra_kv_cache' is missing"},
      {"v4", "extra_topk_indices", std::nullopt, "'extra_topk_indices' is missing"},
      {"v4", "extra_topk_indices", integers({4, 2}, {0, 1, 6, 1, 0, 1, 0, 1}),
       "out of range for the 6 slots of 'extra_kv_cache'"},
      {"v4", "extra_topk_length", integers({4}, {1, 3, 1, 1}), "'extra_topk_length' holds 3"}};
  const Profile profile = LoadProfile("generic");
  for (const auto& [small, name, tensor, message] : slips) {
    Case source = SmallStorage(small);
    source = OpNamed(source.OpName()).Emulate(source, profile, {});
    source.tensors.erase(name);
    if (tensor) source.tensors[name] = *tensor;
    const CaseResult result = VerifyCase(source, profile, Tier::kBound, {});
    EXPECT_EQ(result.verdict, Verdict::kError) << message;
    EXPECT_NE(result.summary.find(message), std::string::npos) << result.summary;
  }
}

TEST(Storage, OnlyACaseThatNeedsItIsSavedAsVersion2) {
  for (const Case& small : test::SmallCases()) {
    const bool later =
        small.name.starts_with("separate") || small.name == "v4" || small.name == "latent-heads";
    EXPECT_EQ(WithVersion(small).metadata["version"], later ? "2" : "1") << small.name;
  }
}

// Against rounding itself: a number is its own nearest source exactly if it rounds to that code.
TEST(Fp8Output, ACodeStandsForTheNumbersThatRoundToIt) {
  for (const Format& format : {kE4m3, kE4m3Fnuz, kE5m2}) {
    const Fp8Output fp8 = {format, 0.37F};
    const auto stored = [&](double result) {
      const double code =
          RoundTo(result / fp8.scale, format, Rounding::kNearestEven, Overflow::kSaturate);
      return static_cast<float>(code) * fp8.scale;
    };
    for (int step = 0; step < 695; ++step) {
      const double size = 1e-6 * std::pow(1.0371, step);  // Up to 1e5.
      for (const double result : {size, -size}) {
        for (const double other : {result, result * 1.04, result * 0.96, -result}) {
          const double nearest =
              NearestSource({true, fp8.format, fp8.scale}, false, stored(other), result);
          EXPECT_EQ(nearest == result, stored(other) == stored(result)) << result << " " << other;
          EXPECT_LE(std::fabs(nearest - result), std::fabs(other - result));
        }
      }
    }
  }
}

TEST(Fp8Output, FailsWithAScaleThreePercentOff) {
  Case source = LoadCase(test::VariantCaptures("vllm-unified-fp8kv-token").at(0));
  std::vector<float> codes = ReadFloats(source.Require("out"), "out");
  const Fp8Output fp8 = {kE4m3, 0.011F};
  fp8.ToCodes(codes);
  source.tensors["out"] = TensorOfValues(kE4m3, source.Require("out").shape, codes);
  source.tensors["out_scale"] = TensorOfValues(kFp32, {1}, {&fp8.scale, 1});
  EXPECT_EQ(TightVerdict(source), Verdict::kPass);
  EXPECT_EQ(TightVerdict(WithTimes(source, "out_scale", 1.03F)), Verdict::kFail);
}

}  // namespace
}  // namespace lastbit
