// Correct kernels in other orders than the emulator's, on hostile inputs. None may fail.
#include <gtest/gtest.h>

#include <numeric>

#include "emulator/case/arrays.h"
#include "emulator/merge/merge_states.h"
#include "numerics/quantize.h"
#include "tests/helpers/random_recipe.h"
#include "verify/engine/step.h"
#include "verify/ops/catalogue.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

// Ordinary, of one sign, all equal, few distinct, sparse, or spread over many binades.
std::vector<float> Hostile(Random& random, int64_t count, double size) {
  const int64_t kind = random.Between(0, 5);
  const double common = random.Uniform(0.5, 2);
  std::vector<float> values(count);
  for (float& value : values) {
    const double bell = random.Bell();
    const std::array<double, 6> kinds = {bell,
                                         std::fabs(bell),
                                         common,
                                         common * random.Between(-1, 1),
                                         random.Chance(0.05) ? bell : 0,
                                         bell * Pow2(random.Between(-14, 0))};
    value = static_cast<float>(size * kinds[kind]);
  }
  return values;
}

void MakeHostile(Random& random, Case& call, const std::string& name, double size) {
  if (const Tensor* tensor = call.Find(name)) {
    call.tensors[name] = TensorOfValues(*FormatOf(tensor->dtype), tensor->shape,
                                        Hostile(random, tensor->Size(), size));
  }
}

Case FromSuite(Random& random, std::string_view op) {
  std::vector<Trial> trials = OpNamed(op).Suite(FaultModelOf(op).Variants().at(0), Profile(),
                                                SuiteSize::kQuick, random.Bits());
  std::erase_if(trials, [](const Trial& trial) {
    return trial.id.find("deepseek") != std::string::npos || trial.id.ends_with("long") ||
           trial.edition > 2;
  });
  return random.Pick(trials).make().at(0);
}

void ExpectNoAlarm(const Case& completed, const Profile& profile = {}) {
  for (const Tier tier : {Tier::kBound, Tier::kTight}) {
    const CaseResult result = VerifyCase(completed, profile, tier, {2});
    EXPECT_TRUE(result.verdict == Verdict::kPass || result.verdict == Verdict::kInconclusive)
        << CaseText(result);
  }
}

// The same products in another order.
Tensor Permuted(const Tensor& tensor, std::span<const int64_t> order) {
  const std::vector<float> values = ReadFloats(tensor, "operand");
  std::vector<float> moved(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    moved[i] = values[i - i % order.size() + order[i % order.size()]];
  }
  return TensorOfValues(kE4m3, tensor.shape, moved);
}

TEST(StepSoundness, IndexerOnAnyUnitAndInAnyOrder) {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    constexpr int64_t kKeys = 40;
    const int64_t heads = random.Pick({1, 5, 32, 64});
    const int64_t width = random.Pick({32, 64, 128});
    Case call;
    call.metadata = {{"op", "indexer_logits"}, {"top_k", "9"}};
    call.tensors = {
        {"q", TensorOfValues(kE4m3, {1, heads, width},
                             Hostile(random, heads * width, random.Pick({0.02, 1.0, 120.0})))},
        {"k", TensorOfValues(kE4m3, {kKeys, width},
                             Hostile(random, kKeys * width, random.Pick({0.02, 1.0, 120.0})))},
        {"weights", TensorOfValues(kFp32, {1, heads}, Hostile(random, heads, 1e-3))},
        {"k_scale", TensorOfValues(kFp32, {kKeys}, Hostile(random, kKeys, 0.01))},
        {"cu_seqlen_ks", ListOf({0})},
        {"cu_seqlen_ke", ListOf({kKeys})}};
    using enum MatrixUnit;
    Profile profile;
    profile.contract.units = {
        random.Pick({kIeee, kAda, kHopperMma, kHopperWgmma, kHopperWgmma, kBlackwell, kCdna3})};
    profile.indexer = {profile.contract.units[0], random.Pick({1, 4, 8}), random.Chance(0.5),
                       random.Chance(0.5), random.Pick(AllOf<KeyScaling>())};
    std::vector<int64_t> order(width);
    std::iota(order.begin(), order.end(), 0);
    if (seed % 3 == 1) std::reverse(order.begin(), order.end());
    if (seed % 3 == 2) random.Shuffle(order);
    Case reordered = call;
    for (const char* name : {"q", "k"})
      reordered.tensors[name] = Permuted(call.Require(name), order);

    for (const auto& [op, output] :
         {std::pair{"indexer_topk", "topk_indices"}, {"indexer_logits", "logits"}}) {
      call.metadata["op"] = op;
      call.tensors[output] = OpNamed(op).Emulate(reordered, profile, {}).Require(output);
      ExpectNoAlarm(call, profile);
    }
  }
}

TEST(StepSoundness, MergeInPairsInAnyOrder) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t parts = random.Pick({2, 3, 64});
    std::vector<float> lse = Hostile(random, parts * 6, random.Pick({1e-3, 1.0, 30.0}));
    const auto offset = random.Pick({0.0F, -7.0F, 3000.0F});
    for (float& value : lse) {
      value = random.Chance(0.2) ? random.Pick({INFINITY, -INFINITY, -1e30F}) : value + offset;
    }
    Case call;
    call.metadata = {{"op", "merge_states"}, {"lse_base", random.Pick({"e", "2"})}};
    call.tensors = {
        {"part_lse", TensorOfValues(kFp32, {parts, 2, 3}, lse)},
        {"part_out", TensorOfValues(kFp32, {parts, 2, 3, 8}, Hostile(random, parts * 48, 1))}};
    const MergeProblem whole = ResolveMerge(call, LseBase::kE);
    std::vector<AttentionOutputs> left = whole.parts;
    while (left.size() > 1) {
      if (seed % 2 == 0) random.Shuffle(left);
      MergeProblem pair = whole;
      pair.parts.assign(left.end() - 2, left.end());
      left.pop_back();
      left.back() = MergeStates(pair);
    }
    ExpectNoAlarm(WithMerged(call, whole, left[0]));
  }
}

TEST(StepSoundness, AttentionInsideLargerOpsUnderRandomRecipes) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Case call = FromSuite(random, seed % 2 == 0 ? "chunked_prefill" : "mla_layer");
    for (const char* name : {"q", "k", "v", "q_nope", "q_pe", "kv_cache"}) {
      MakeHostile(random, call, name, random.Pick({0.1, 1.0}));
    }
    for (const char* name : {"w_uk", "w_uv"}) MakeHostile(random, call, name, 0.02);
    call.metadata["path"] = random.Pick({"absorbed", "expanded"});
    call.metadata["chunk_length"] = random.Pick({"16", "100"});
    Profile profile;
    profile.recipe = RandomRecipe(random);
    if (call.OpName() == "mla_layer" && profile.recipe->matrix_unit == MatrixUnit::kCdna2) continue;
    ExpectNoAlarm(OpNamed(call.OpName()).Emulate(call, profile, {2}));
  }
}

TEST(StepSoundness, WritesAndProductsOfAnySize) {
  for (uint64_t seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Case call = FromSuite(random, seed % 6 == 0   ? "mla_preprocess"
                                  : seed % 6 == 1 ? "projection"
                                                  : "cache_write");
    for (const char* name : {"kv", "x"})
      MakeHostile(random, call, name, random.Pick({1e-6, 1.0, 300.0}));
    for (const char* name : {"hidden", "gamma", "q_gamma", "weight"})
      MakeHostile(random, call, name, 1);
    if (call.String("kv_format") == "mxfp4") {
      call.metadata["scale_rule"] = random.Pick(AllNames<MxScale>());
    } else if (call.String("kv_format")) {
      call.metadata["scale_rule"] = random.Pick(AllNames<Fp8Scale>());
    }
    Profile strict;
    strict.contract.output_roundings = 1;
    ExpectNoAlarm(OpNamed(call.OpName()).Emulate(call, strict, {2}), strict);
  }
}

}  // namespace
}  // namespace lastbit
