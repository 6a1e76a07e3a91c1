// Diagnosis and shrinking of the emulator's own faulty outputs.
#include "verify/run/diagnosis.h"

#include <gtest/gtest.h>

#include "tests/helpers/data.h"
#include "tests/helpers/hostile_case.h"
#include "tests/helpers/other_storage.h"
#include "tests/helpers/random_rules.h"
#include "tests/helpers/small_cases.h"
#include "verify/ops/attention/faults/attention_faults.h"
#include "verify/ops/attention/faults/excerpt.h"
#include "verify/ops/catalogue.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

TEST(Diagnosis, NamesTheFaultInAReplayOfACapture) {
  for (const char* stem : {"flashinfer-fa3-bf16-ragged-p1-peaked", "cudnn-causal",
                           "flashmla-sparse-decode-h128-sq2-unit"}) {
    const Case source = test::BundledCapture(stem);
    const Profile profile = ProfileFor(source, std::nullopt);
    int failed = 0;
    std::vector<std::string> misnamed;
    for (const Fault& fault : AttentionFaultModel().List()) {
      const Case faulty = AttentionFaultModel()
                              .Emulate(source, {}, profile, VariantsOf(fault).front(), {})
                              .completed;
      CaseResult result = VerifyCase(faulty, profile, Tier::kTight, {});
      if (result.verdict != Verdict::kFail) continue;
      DiagnoseCase(faulty, profile, {}, result);
      ++failed;
      EXPECT_EQ(std::ranges::count(result.diagnosis, fault.name), 1) << stem << ": " << fault.name;
      if (result.diagnosis.empty() || result.diagnosis.front() != fault.name)
        misnamed.push_back(fault.name);
    }
    EXPECT_GE(failed, 12) << stem;
    EXPECT_LE(100 * std::ssize(misnamed), 15 * failed) << stem << ": " << Join(misnamed, ", ");
  }
}

// Faults read where no row refers to, so this is where one could leave its tensors.
TEST(Diagnosis, EveryVariantAndShrinkerRunsOnHostileCases) {
  const Profile profile = LoadProfile("generic");
  std::vector<Case> sources;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    test::HostileShape shape = test::RandomShape(random);
    while (std::ranges::max(shape.lengths) > 300) shape = test::RandomShape(random);
    sources.push_back(test::HostileCase(shape, random));
    if (seed % 3 == 0) sources.back() = test::WithOtherStorage(sources.back(), random);
    if (seed >= 12) test::AddRandomRules(sources.back(), random);
  }
  for (const Case& small : test::SmallCases()) {
    if (small.name.starts_with("separate") || small.name == "v4") sources.push_back(small);
  }
  Random(1).Shuffle(sources);
  sources.resize(std::min(std::ssize(sources), 2 * test::Setting("LASTBIT_CALLS", INT32_MAX)));
  for (const Case& source : sources) {
    const Case correct = AttentionFaultModel().Emulate(source, {}, profile, {}, {}).completed;
    for (const Fault& fault : AttentionFaultModel().List()) {
      for (const PlantedFault& planted : VariantsOf(fault)) {
        const Case faulty =
            AttentionFaultModel().Emulate(source, {&correct, 1}, profile, planted, {}).completed;
        for (const std::string& name : ChangedTensors(faulty, correct)) {
          EXPECT_TRUE(name == "out" || name == "lse") << planted.Spelling();
        }
      }
    }
    for (const Shrinker& shrinker : AttentionFaultModel().Shrinkers(correct, {}, profile)) {
      const std::optional<Case> smaller = shrinker();
      if (!smaller) continue;
      EXPECT_EQ(test::RefusalOf([&] { ResolveAttention(*smaller, {}); }), "") << source.name;
    }
  }
}

TEST(Shrinking, AnExcerptOfACaptureKeepsItsRowsReference) {
  for (const char* stem : {"flashinfer-fa3-bf16-ragged-p1-peaked", "cudnn-causal",
                           "flashmla-sparse-decode-h128-sq2-unit"}) {
    const Case source = test::BundledCapture(stem);
    const Profile profile = LoadProfile("generic");
    const CallContext context(source, {}, profile);
    Excerpt excerpt = WholeOf(context);
    excerpt.parts = {excerpt.parts.back()};
    excerpt.heads.begin = excerpt.heads.end - 1;
    excerpt.drops_unused_pages = true;
    Case smaller = Extract(context, excerpt);

    const Range tokens = excerpt.parts.front().tokens;
    const int64_t width = context.problem.value_width;
    const StoredOutputs stored = ResolveOutputs(source, context.problem);
    std::vector<float> out(tokens.Size() * width);
    for (int64_t i = 0; i < tokens.Size(); ++i) {
      stored.out.ReadElements((tokens.begin + i + 1) * context.problem.heads - 1,
                              std::span(out).subspan(i * width, width));
    }
    smaller.tensors["out"] =
        TensorOfValues(context.problem.out_format, {tokens.Size(), 1, width}, out);
    const CaseResult result = VerifyCase(smaller, profile, Tier::kTight, {});
    EXPECT_EQ(result.verdict, Verdict::kPass) << stem << ": " << result.summary;
  }
}

}  // namespace
}  // namespace lastbit
