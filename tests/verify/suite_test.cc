#include "verify/ops/attention/suite/suite.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <set>

#include "emulator/attention/replay.h"
#include "tests/helpers/data.h"
#include "tests/helpers/random_recipe.h"
#include "verify/engine/pairwise.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

Abilities Plain() {
  Abilities abilities;
  abilities.parameters = {"q",         "kv_cache", "block_table", "seq_lens",
                          "qo_indptr", "sm_scale", "causal",      "sinks"};
  return abilities;
}

Abilities Everything() {
  Abilities abilities = Plain();
  abilities.parameters.insert(abilities.parameters.end(), {"topk_indices", "topk_length", "q_scale",
                                                           "kv_scale", "kpe_scale", "v_head_dim"});
  abilities.dtypes = {"bf16", "fp16", "e4m3fn"};
  abilities.kv_formats = {"same", "e4m3fn", "e4m3fnuz", "fp8_ds_mla", "mxfp4"};
  return abilities;
}

Abilities Expanded() {
  Abilities abilities;
  abilities.op = "attention";
  abilities.parameters = {"q", "k", "v", "qo_indptr", "kv_indptr", "sm_scale", "causal", "sinks"};
  return abilities;
}

uint64_t Digest(const Trial& trial) {
  uint64_t digest = 0;
  for (const Case& call : trial.make()) {
    for (const auto& [key, value] : call.metadata) digest = Random(digest, key + value).Bits();
    for (const auto& [name, tensor] : call.tensors) {
      const std::string_view bytes(reinterpret_cast<const char*>(tensor.data),
                                   tensor.Size() * ElementSize(tensor.dtype));
      digest = Random(digest, bytes).Bits();
    }
  }
  return digest;
}

const Trial& Named(const std::vector<Trial>& trials, std::string_view id) {
  const auto found = std::find_if(trials.begin(), trials.end(),
                                  [&](const Trial& trial) { return trial.id == id; });
  if (found == trials.end()) throw std::out_of_range(std::string(id));
  return *found;
}

TEST(Suite, HasUniqueIdsAndQuickIsAPartOfFull) {
  for (const Abilities& abilities : {Plain(), Everything(), Expanded()}) {
    std::set<std::string> ids;
    for (const Trial& trial : AttentionSuite(abilities, {}, SuiteSize::kFull, 0)) {
      EXPECT_TRUE(ids.insert(trial.id).second) << trial.id;
      EXPECT_EQ(trial.id.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.+"),
                std::string::npos)
          << trial.id;
    }
    for (const Trial& trial : AttentionSuite(abilities, {}, SuiteSize::kQuick, 0)) {
      EXPECT_TRUE(ids.contains(trial.id)) << trial.id;
    }
  }
}

TEST(Suite, DependsOnTheSeedAndOnNothingElse) {
  const auto quick = AttentionSuite(Everything(), {}, SuiteSize::kQuick, 7);
  const auto full = AttentionSuite(Everything(), {}, SuiteSize::kFull, 7);
  const auto other = AttentionSuite(Everything(), {}, SuiteSize::kQuick, 8);
  for (const char* id : {"dense-bf16-mxfp4", "dense-fp16-fp8_ds_mla", "sinks-near+20", "heads-3"}) {
    const uint64_t digest = Digest(Named(quick, id));
    test::ForEachSimdTarget([&] { EXPECT_EQ(Digest(Named(full, id)), digest) << id; });
    EXPECT_NE(Digest(Named(other, id)), digest) << id;
  }
}

TEST(Suite, SkipsWhatAKernelCannotExpressAndSaysWhy) {
  Abilities abilities;
  abilities.parameters = {"q", "kv_cache", "block_table", "seq_lens", "sm_scale"};
  abilities.heads = {16};
  abilities.page_sizes = {64};
  abilities.dtypes = {"fp16"};
  const auto trials = AttentionSuite(abilities, {}, SuiteSize::kQuick, 0);
  EXPECT_EQ(Named(trials, "sinks-near+0").skipped_because, "the kernel takes no 'sinks'");
  EXPECT_EQ(Named(trials, "causal-3").skipped_because, "the kernel takes no 'qo_indptr'");
  for (const Trial& trial : trials) {
    if (!trial.make || trial.id.starts_with("long")) continue;
    for (const Case& call : trial.make()) {
      const Tensor& q = call.Require("q");
      EXPECT_EQ(q.shape, (Shape{call.Require("seq_lens").Size(), 16, 576})) << trial.id;
      EXPECT_EQ(q.dtype, DType::kF16) << trial.id;
      EXPECT_EQ(call.Require("kv_cache").shape[1], 64) << trial.id;
      EXPECT_EQ(call.Find("sinks"), nullptr) << trial.id;
    }
  }
}

TEST(Suite, CallsMadeInPlaceHaveOneShape) {
  int sequences = 0;
  for (const Trial& trial : AttentionSuite(Everything(), {}, SuiteSize::kQuick, 0)) {
    if (trial.mode != CallMode::kInPlace) continue;
    ++sequences;
    const std::vector<Case> calls = trial.make();
    for (const auto& [name, tensor] : calls.front().tensors) {
      for (const Case& call : calls) EXPECT_EQ(call.Require(name).shape, tensor.shape) << trial.id;
    }
  }
  EXPECT_GT(sequences, 0);
}

// LASTBIT_SUITE_SEED runs all of `full` with that seed, in place of a sample of `quick`.
TEST(Suite, RaisesNoFalseAlarmOnRandomRecipes) {
  const char* seed = std::getenv("LASTBIT_SUITE_SEED");
  const SuiteSize size = seed != nullptr ? SuiteSize::kFull : SuiteSize::kQuick;
  Random random(seed != nullptr ? std::atoi(seed) : 0);
  int passed = 0;
  int judged = 0;
  for (const Abilities& abilities : {Plain(), Everything(), Expanded()}) {
    for (const Trial& trial : AttentionSuite(abilities, {}, size, random.Bits())) {
      if (!trial.make || trial.needs_cuda_judge) continue;
      if (seed == nullptr && !random.Chance(0.25)) continue;
      const Case call = trial.make().back();
      Recipe recipe = RandomRecipe(random);
      const AttentionProblem problem = ResolveAttention(call, {});
      if (problem.query_format.Bits() == 8) recipe.matrix_unit = MatrixUnit::kHopperWgmma;
      const CaseResult result = VerifyCase(WithOutputs(call, problem, Replay(problem, recipe, {})),
                                           Profile(), Tier::kTight, {});
      ++judged;
      passed += result.verdict == Verdict::kPass ? 1 : 0;
      EXPECT_TRUE(result.verdict == Verdict::kPass || result.verdict == Verdict::kInconclusive)
          << CaseText(result);
      if (result.verdict == Verdict::kInconclusive && problem.query_format.Bits() == 16) {
        std::cout << CaseText(result);
      }
    }
  }
  EXPECT_GT(passed, judged * 9 / 10);
}

TEST(Pairwise, CoversEveryPairInFewRows) {
  const std::vector<int> levels = {7, 5, 4, 2, 5, 3};
  Random random(1);
  const auto rows = PairwiseRows(levels, random);
  for (size_t a = 0; a < levels.size(); ++a) {
    for (size_t b = a + 1; b < levels.size(); ++b) {
      std::set<std::pair<int, int>> seen;
      for (const std::vector<int>& row : rows) seen.emplace(row[a], row[b]);
      EXPECT_EQ(std::ssize(seen), levels[a] * levels[b]);
    }
  }
  EXPECT_LE(rows.size(), 50U);  // 35 is the least possible.
}

}  // namespace
}  // namespace lastbit
