#include <gtest/gtest.h>

#include "emulator/case/case_file.h"
#include "tests/helpers/data.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

std::vector<Case> CapturesOf(std::string_view prefix) {
  std::vector<Case> captures;
  for (const std::string& path : test::RecipeCaptures(prefix)) captures.push_back(LoadCase(path));
  EXPECT_FALSE(captures.empty()) << prefix;
  return captures;
}

Profile Changed(std::string_view name, std::string_view lines) {
  return ParseProfile(Text("version = 1\nextends = '{}'\n[recipe]\n{}", name, lines), "a.toml");
}

int64_t DifferingWords(std::string_view prefix, const Profile& profile) {
  int64_t differing = 0;
  for (const Case& capture : CapturesOf(prefix)) {
    const CaseResult result = VerifyCase(capture, profile, Tier::kExact, {2});
    EXPECT_GT(result.compared, 0) << CaseText(result);
    differing += result.differing;
  }
  return differing;
}

TEST(LibraryRecipes, ReproduceEveryCapture) {
  for (const auto& [prefix, profile] : {std::pair("vllm-fa3-", "vllm-fa3"),
                                        {"vllm-unified-", "vllm-unified"},
                                        {"flashmla-v4-", "flashmla-sparse-decode"},
                                        {"good-flashmla-fp8q-", "flashmla-dense-fp8"}}) {
    EXPECT_EQ(DifferingWords(prefix, LoadProfile(profile)), 0) << prefix;
  }
}

TEST(LibraryRecipes, NeedTheirOwnFields) {
  for (const char* line :
       {"weight_offset = 0", "tile_origin = 'split'", "tanh = 'exact'", "cap_form = 'ratio'",
        "lse_form = 'fused-max'", "split_plan = 'none'", "split_rows = 16", "sink = 'denominator'",
        "sink_exponent = 'unfused'"}) {
    EXPECT_GT(DifferingWords("vllm-fa3-", Changed("vllm-fa3", line)), 0) << line;
  }
  for (const char* line : {"cache_scale = 'rounded'", "interleave_scores = false"}) {
    EXPECT_GT(DifferingWords("vllm-unified-", Changed("vllm-unified", line)), 0) << line;
  }
}

TEST(LibraryRecipes, LeaveOpenOnlyWhatTheyNameInARowWithoutKeys) {
  Case capture = CapturesOf("edge-flaggems-empty-row-nan").at(0);
  const auto verdict = [&](std::string_view value) {
    const Profile profile = Changed("generic", Text("empty_output = '{}'", value));
    return VerifyCase(capture, profile, Tier::kExact, {}).verdict;
  };
  EXPECT_EQ(verdict("zero"), Verdict::kFail);
  EXPECT_EQ(verdict("zero-or-nan"), Verdict::kPass);
  for (const auto& [word, expected] : {std::pair(-0.0F, Verdict::kPass), {1.0F, Verdict::kFail}}) {
    capture.tensors["out"] = TensorOfValues(kBf16, {1, 1, 512}, std::vector(512, word));
    EXPECT_EQ(verdict("zero"), expected);
    EXPECT_EQ(verdict("zero-or-nan"), expected);
    EXPECT_EQ(verdict("nan"), Verdict::kFail);
  }
}

TEST(RecipeOverrides, ApplyInOrderToTheShapesThatTheyName) {
  const Case capture = CapturesOf("vllm-fa3-fp8q-head-scales").at(0);
  const auto tile_under = [&](std::string_view overrides) {
    const Profile profile = Changed("generic", Text("tile = 16\noverride = [{}]", overrides));
    return RequireRecipe(profile, ResolveAttention(capture, {})).tile;
  };
  EXPECT_EQ(tile_under("{when = {width = 128, causal = true, max_group = 4}, tile = 32}"), 32);
  EXPECT_EQ(tile_under("{when = {width = 128, window = true}, tile = 32}"), 16);
  EXPECT_EQ(tile_under("{when = {min_group = 5}, tile = 32}"), 16);
  EXPECT_EQ(tile_under("{when = {page_multiple = 32}, tile = 32}"), 16);
  EXPECT_EQ(tile_under("{when = {query_bits = 8}, tile = 32}, {when = {}, tile = 48}"), 48);
  EXPECT_EQ(RequireRecipe(Changed("vllm-fa3", "tile = 48"), ResolveAttention(capture, {})).tile,
            48);
}

TEST(RecipeOverrides, AreWrittenAsTheyAreRead) {
  const Profile known = LoadProfile("vllm-fa3");
  std::string text;
  for (const RecipeOverride& change : known.overrides) text += OverrideText(change);
  const Profile read = Changed("generic", text);
  ASSERT_EQ(read.overrides.size(), known.overrides.size());
  for (size_t i = 0; i < read.overrides.size(); ++i) {
    EXPECT_TRUE(read.overrides[i].when == known.overrides[i].when) << i;
    EXPECT_TRUE(read.overrides[i].values == known.overrides[i].values) << i;
  }
}

TEST(RecipeOverrides, NameWhatIsWrongWithThem) {
  for (const auto& [lines, cause] :
       {std::pair("[recipe.override]\ntile = 32", "write [[recipe.override]]"),
        {"override = [{tile = 32}]", "needs a 'when'"},
        {"override = [{when = {max_widht = 64}, tile = 32}]", "did you mean 'max_width'"},
        {"override = [{when = {min_rows = 9, max_rows = 8}}]", "leaves no 'rows'"},
        {"override = [{when = {page_multiple = 0}}]", "at least 1"},
        {"override = [{when = {width = 64}, tile = 0}]", "'tile' is 0"}}) {
    const std::string refusal = test::RefusalOf([text = lines] { Changed("generic", text); });
    EXPECT_NE(refusal.find(cause), std::string::npos) << refusal;
  }
}

}  // namespace
}  // namespace lastbit
