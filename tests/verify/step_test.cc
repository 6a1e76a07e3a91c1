// What holds for every op around attention: its emulator passes its suite, and its faults do not.
#include <gtest/gtest.h>

#include "tests/helpers/data.h"
#include "verify/engine/step.h"
#include "verify/ops/catalogue.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"
#include "verify/run/diagnosis.h"

namespace lastbit {
namespace {

std::vector<std::string> StepNames() {
  std::vector<std::string> names = OpNames();
  std::erase_if(names, [](const std::string& name) { return name.ends_with("attention"); });
  return names;
}

class Steps : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    for (const Trial& trial : op_.Suite(model_.Variants().at(0), profile_, SuiteSize::kQuick, 1)) {
      calls_.push_back(trial.make().at(0));
    }
    ASSERT_FALSE(calls_.empty());
  }

  const Op& op_ = OpNamed(GetParam());
  const FaultModel& model_ = FaultModelOf(GetParam());
  const Profile profile_ = LoadProfile("generic");
  std::vector<Case> calls_;
};

TEST_P(Steps, TheEmulatorPassesWithAnyNumberOfThreads) {
  // Under a sanitizer, the first few are enough.
  calls_.resize(std::min(std::ssize(calls_), test::Setting("LASTBIT_CALLS", INT64_MAX)));
  for (const Case& call : calls_) {
    const Case completed = op_.Emulate(call, profile_, {2});
    EXPECT_FALSE(op_.Describe(completed, profile_).empty());
    const CaseResult bound = VerifyCase(completed, profile_, Tier::kBound, {2});
    const CaseResult tight = VerifyCase(completed, profile_, Tier::kTight, {2});
    EXPECT_EQ(bound.verdict, Verdict::kPass) << CaseText(bound);
    EXPECT_EQ(tight.verdict, Verdict::kPass) << CaseText(tight);
    EXPECT_EQ(tight.row_ratios, VerifyCase(completed, profile_, Tier::kTight, {1}).row_ratios);
  }
}

TEST_P(Steps, EveryFaultIsCaughtAndNamed) {
  for (const Fault& fault : model_.List()) {
    for (const PlantedFault& planted : VariantsOf(fault)) {
      bool named = false;
      for (size_t i = 0; i < calls_.size() && !named; ++i) {
        const Case completed = model_.Emulate(calls_[i], {}, profile_, planted, {2}).completed;
        const CaseResult result = VerifyCase(completed, profile_, Tier::kTight, {2});
        ASSERT_NE(result.verdict, Verdict::kError) << planted.Spelling() << CaseText(result);
        if (result.verdict != Verdict::kFail) continue;
        const CatalogueMatches matches = model_.Diagnose({completed}, result, profile_, {2});
        named = !matches.suspects.empty() && matches.suspects[0].planted.fault == &fault;
      }
      EXPECT_TRUE(named) << planted.Spelling();
    }
  }
}

TEST_P(Steps, ShrinkersGiveSmallerCallsThatCanBeJudged) {
  const Case& call = calls_.front();
  const Case completed = op_.Emulate(call, profile_, {2});
  const CaseResult result = VerifyCase(completed, profile_, Tier::kBound, {2});
  const std::vector<Shrinker> shrinkers = model_.Shrinkers(completed, result, profile_);
  ASSERT_FALSE(shrinkers.empty());
  for (const Shrinker* shrinker : {&shrinkers.front(), &shrinkers.back()}) {
    const Case smaller = (*shrinker)().value();
    EXPECT_LT(BytesOf(smaller), BytesOf(call));
    const CaseResult own =
        VerifyCase(op_.Emulate(smaller, profile_, {2}), profile_, Tier::kBound, {2});
    EXPECT_TRUE(own.verdict == Verdict::kPass || own.verdict == Verdict::kInconclusive)
        << CaseText(own);
  }
}

// Whatever is missing or has the wrong shape, the answer is a verdict or a message, not a crash.
TEST_P(Steps, DamagedCasesAreRefused) {
  const Case completed = op_.Emulate(calls_.front(), profile_, {2});
  int errors = 0;
  for (const auto& [name, tensor] : completed.tensors) {
    std::vector<Case> damaged(4, completed);
    damaged[0].tensors.erase(name);
    --damaged[1].tensors[name].shape.front();
    damaged[2].tensors[name].shape.back() = 0;
    damaged[3].tensors[name] = TensorOfIntegers({}, std::array<int64_t, 1>{-7});
    for (const Case& source : damaged) {
      const CaseResult result = VerifyCase(source, profile_, Tier::kTight, {2});
      errors += result.verdict == Verdict::kError ? 1 : 0;
      EXPECT_FALSE(result.summary.empty());
    }
  }
  EXPECT_GE(errors, 4);
}

TEST(Topk, IsJudgedAsASet) {
  Case call;
  call.metadata["op"] = "indexer_topk";
  call.tensors = {
      {"logits", TensorOfValues(kFp32, {1, 7}, std::array{9.F, 1.F, 5.F, 2.F, 2.F, 7.F, 9.F})},
      {"cu_seqlen_ks", ListOf({1})},
      {"cu_seqlen_ke", ListOf({6})}};
  const auto report = [&](const std::vector<int64_t>& list) {
    call.tensors["topk_indices"] = TensorOfIntegers({1, std::ssize(list)}, list);
    return CaseText(VerifyCase(call, Profile(), Tier::kTight, {}));
  };
  const std::vector<std::pair<std::vector<int64_t>, std::string>> lists = {
      {{4, 1, 2}, "PASS"},
      {{3, 4, 1}, "PASS"},
      {{0, -1, 1, 2, 3, 4}, "PASS"},
      {{4, 1, 1}, "repeats the index 1"},
      {{4, 1, 5}, "outside the span"},
      {{4, 1, -1}, "holds 2 keys, but should hold 3"},
      {{4, 2, 3}, "index 1 (logit 5) is left out"}};
  for (const auto& [list, words] : lists) {
    EXPECT_NE(report(list).find(words), std::string::npos) << report(list);
  }
}

TEST(NzCache, AttentionReadsItAndFailsAPlainOneReadSo) {
  const Case plain = test::BundledCapture("flashinfer-fa3-bf16-causal-p16-unit");
  const Profile profile = ProfileFor(plain, {});
  Case misread = plain;
  misread.metadata["kv_layout"] = "nz";
  Case nz = misread;
  for (const auto& [name, cache] : plain.tensors) {
    if (!name.ends_with("_cache")) continue;
    const int64_t page = cache.shape[1];
    const int64_t width = cache.shape.back();
    const std::vector<float> values = ReadFloats(cache, name);
    std::vector<float> moved(values.size());
    for (int64_t i = 0; i < cache.Size(); ++i) {
      const int64_t key = i / width % page;
      const int64_t dim = i % width;
      moved[i - i % (page * width) + dim / 16 * page * 16 + key * 16 + dim % 16] = values[i];
    }
    nz.tensors[name] = TensorOfValues(kBf16, {cache.shape[0], width / 16, page, 16}, moved);
  }
  EXPECT_EQ(VerifyCase(nz, profile, Tier::kExact, {2}).verdict, Verdict::kPass);
  EXPECT_EQ(VerifyCase(misread, profile, Tier::kBound, {2}).verdict, Verdict::kFail);
}

INSTANTIATE_TEST_SUITE_P(, Steps, testing::ValuesIn(StepNames()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace lastbit
