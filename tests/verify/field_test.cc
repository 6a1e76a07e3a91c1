// What follows from an op's table, for every field in it.
#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "emulator/cache/nz_layout.h"
#include "tests/helpers/data.h"
#include "tests/helpers/random_rules.h"
#include "tests/helpers/small_cases.h"
#include "verify/engine/calling_convention.h"
#include "verify/engine/field_digest.h"
#include "verify/engine/field_slices.h"
#include "verify/ops/attention/faults/attention_faults.h"
#include "verify/ops/attention/faults/excerpt.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

using NameSet = std::set<std::string>;

const Profile& FieldProfile() {
  static const Profile kProfile = ParseProfile(test::kSmallProfile, "small");
  return kProfile;
}

Tensor OneFloat(float value) { return TensorOfValues(kFp32, {1}, std::array{value}); }
Tensor IndexList(const std::vector<int64_t>& values) {
  return TensorOfIntegers({std::ssize(values)}, values);
}

Case SmallCase(std::string_view name) {
  for (const Case& small : test::SmallCases()) {
    if (small.name == name) return small;
  }
  throw std::logic_error("no such case");
}

// Two cases that differ in one input. In the second it is not neutral.
struct FieldExample {
  const Field& field;
  Case before;
  Case after;

  std::string Label() const { return after.OpName() + "." + field.name; }
};

// The small cases, and more that use what those do not.
std::vector<Case> CasesWithEveryTensor() {
  std::vector<Case> cases = test::SmallCases();
  const auto add = [&](const char* base, const char* op, std::initializer_list<const char*> taken,
                       const decltype(Case::tensors)& more) {
    Case made = SmallCase(base);
    made.metadata["op"] = op;
    for (const char* name : taken) made.tensors.erase(name);
    for (const auto& [name, tensor] : more) made.tensors[name] = tensor;
    cases.push_back(made);
  };
  const Case expanded = SmallCase("expanded");
  const auto fp8 = [&](const char* name) {
    const Tensor& wide = expanded.Require(name);
    std::vector<float> values = ReadFloats(wide, name);
    for (float& value : values) value = std::fabs(value);  // Read as fnuz, -0 would be NaN.
    return TensorOfValues(kE4m3, wide.shape, values);
  };
  const Case lists = SmallCase("page-lists");
  const Tensor scale = OneFloat(0.7F);
  add("expanded", "attention", {},
      {{"q", fp8("q")},
       {"k", fp8("k")},
       {"v", fp8("v")},
       {"q_scale", scale},
       {"kv_scale", scale},
       {"sinks", SmallCase("paged").Require("sinks")}});
  add("expanded", "attention", {"q"},
      {{"q_nope", lists.Require("q_nope")},
       {"q_pe", lists.Require("q_pe")},
       {"k", fp8("k")},
       {"v", fp8("v")},
       {"k_scale", scale},
       {"v_scale", OneFloat(1.3F)}});
  for (const Case& small : test::SmallCases()) {
    if (!CacheFormOf(small.OpName()) || small.Find("topk_indices") != nullptr) continue;
    cases.push_back(test::WithRuleTensors(small));
  }
  add("paged-logits", "indexer_topk", {}, {});
  cases.back().metadata["top_k"] = "3";
  add("slots", "slot_conversion", {"qo_indptr"}, {{"request_ids", IndexList({0, 0, 1, 1})}});
  add("batch", "batch_metadata", {},
      {{"query_lens", IndexList({2, 2})}, {"cos_cache", scale}, {"sin_cache", scale}});
  // Other ops take a cache and its index in all of attention's forms.
  for (Case cache : {lists, SmallCase("sparse")}) {
    for (const char* name : {"q", "q_nope", "q_pe", "q_scale"}) cache.tensors.erase(name);
    add("layer", "mla_layer", {"kv_cache", "block_table", "seq_lens"}, cache.tensors);
    add("write-fp8", "cache_write", {"kv_cache", "kv_scale"}, cache.tensors);
    add("preprocess", "mla_preprocess", {"kv_cache"}, cache.tensors);
  }
  return cases;
}

// Another valid value.
Tensor OtherTensor(const std::string& name, const Tensor& tensor) {
  if (tensor.dtype == DType::kI32) {
    std::vector<int64_t> values = ReadIntegers(tensor, name);
    if (name == "kv_indptr" && values[1] == 2) {
      values = {0, 1, 3};  // Of pages.
    } else {
      values[name.ends_with("indptr") ? 1 : 0] -= values[0] == 0 ? -1 : 1;
    }
    return TensorOfIntegers(tensor.shape, values);
  }
  const Tensor packed = Contiguous(tensor);
  const int size = ElementSize(tensor.dtype);
  std::vector<std::byte> bytes(packed.data, packed.data + packed.Size() * size);
  for (size_t i = size / 2; i < bytes.size(); i += size) bytes[i] ^= std::byte{1};
  return TensorOfBytes(tensor.dtype, tensor.shape, std::move(bytes));
}

std::string OtherSetting(const Field& field) {
  const std::map<std::string, std::string> values = {
      {"kv_format", "e4m3fnuz"},    {"kv_layout", "nz"},       {"lse_base", "2"},
      {"lse_sink", "excluded"},     {"rope_style", "halves"},  {"lse_layout", "heads-tokens"},
      {"rope_position", "first"},   {"scale_rule", "ceil"},    {"topk_origin", "row"},
      {"path", "expanded"},         {"max_context_len", "64"}, {"kernel_page_size", "2"},
      {"causal_align", "top-left"}, {"all_fields", "1"}};
  if (values.contains(field.name)) return values.at(field.name);
  return field.kind == FieldKind::kFlag ? "true" : field.kind == FieldKind::kNumber ? "0.3" : "8";
}

std::optional<FieldExample> ExampleOf(const Field& field, const Case& small) {
  FieldExample example = {field, small, small};
  if (field.IsTensor()) {
    const Tensor* tensor = small.Find(field.name);
    if (tensor == nullptr) return std::nullopt;
    example.after.tensors[field.name] = OtherTensor(field.name, *tensor);
    return example;
  }
  // Of attention's cases, only those with a scale have fp8 bytes for `kv_format` to speak of.
  if (field.name == "kv_format" && CacheFormOf(small.OpName()) && !small.Find("kv_scale")) {
    return std::nullopt;
  }
  if (small.OpName() == "paged_attention" && OtherSetting(field) == "nz") {
    // The same bytes under the other layout have other shapes, so they are moved.
    example.after.metadata[field.name] = "HND";
    for (const char* name : {"k_cache", "v_cache"}) {
      example.after.tensors[name] = Contiguous(Transposed(small.Require(name), 1, 2));
    }
    return example;
  }
  if (small.OpName() == "paged_attention" &&
      (field.name == "v_head_dim" || field.name == "kv_format")) {
    if (field.name == "kv_format" && small.Require("k_cache").dtype != DType::kE5m2)
      return std::nullopt;
    example.after.metadata[field.name] = field.name == "kv_format" ? "e5m2" : "32";
    return example;
  }
  if (field.name == "max_context_len" && !small.Find("kv_cache")) return std::nullopt;
  example.after.metadata[field.name] = OtherSetting(field);
  if (field.kind == FieldKind::kFlag) example.before.metadata.erase(field.name);
  return example;
}

// One for every input of every op. A new field needs a case above that uses it.
std::vector<FieldExample> FieldExamples() {
  const std::vector<Case> cases = CasesWithEveryTensor();
  std::vector<FieldExample> examples;
  for (const std::string& op : OpNames()) {
    for (const Field& field : OpNamed(op).Fields()) {
      if (field.role != FieldRole::kOperand && field.role != FieldRole::kOption) continue;
      const size_t count = examples.size();
      for (const Case& small : cases) {
        if (small.OpName() != op || examples.size() > count) continue;
        if (const auto example = ExampleOf(field, small)) examples.push_back(*example);
      }
      EXPECT_GT(examples.size(), count) << "no case of " << op << " has " << field.name;
    }
  }
  return examples;
}

std::string InputDigest(Case source) {
  const Op& op = OpNamed(source.OpName());
  if (CacheFormOf(source.OpName())) source = op.Emulate(source, FieldProfile(), {});
  Digest inputs;
  Digest outputs;
  op.AddToDigests(source, FieldProfile(), inputs, outputs);
  return inputs.Hex();
}

TEST(EveryField, ChangesTheDigestOfTheInputs) {
  NameSet unchanged;
  for (const FieldExample& example : FieldExamples()) {
    SCOPED_TRACE(example.Label());
    if (InputDigest(example.before) == InputDigest(example.after))
      unchanged.insert(example.Label());
  }
  // Stored reports fix what counts. These say how the LSE is written, or repeat what the bytes or
  // the shapes say.
  EXPECT_EQ(
      unchanged,
      (NameSet{"attention.lse_base", "attention.lse_layout", "attention.lse_sink",
               "attention.v_head_dim", "chunked_prefill.lse_layout", "indexer_logits.kv_format",
               "indexer_topk.kv_format", "mla_attention.lse_base", "mla_attention.lse_layout",
               "mla_attention.lse_sink", "paged_attention.kv_format", "paged_attention.kv_layout",
               "paged_attention.lse_base", "paged_attention.lse_layout", "paged_attention.lse_sink",
               "paged_attention.v_head_dim"}));
}

// The last request's second head must keep its reference, which every field has a part in.
void ExpectExcerptKeepsItsRows(const Case& whole) {
  const Op& op = OpNamed(whole.OpName());
  const CallContext context(whole, {}, FieldProfile());
  Excerpt excerpt = WholeOf(context);
  excerpt.parts = {excerpt.parts.back()};
  excerpt.heads = {1, 2};
  excerpt.drops_unused_pages = context.paged;
  const Expectations all = op.Expect(whole, FieldProfile(), {}, {});
  const Expectations part = op.Expect(Extract(context, excerpt), FieldProfile(), {}, {});

  const Range tokens = excerpt.parts.front().tokens;
  const int64_t width = context.problem.value_width;
  ASSERT_EQ(std::ssize(part.out.reference), tokens.Size() * width);
  for (int64_t i = 0; i < tokens.Size(); ++i) {
    const int64_t row = (tokens.begin + i) * context.problem.heads + 1;
    EXPECT_EQ(part.lse.value().reference[i], all.lse.value().reference[row]);
    for (int64_t dim = 0; dim < width; ++dim) {
      EXPECT_EQ(part.out.reference[i * width + dim], all.out.reference[row * width + dim]);
    }
  }
}

TEST(EveryField, SurvivesShrinking) {  // Only attention's cases are shrunk.
  for (const FieldExample& example : FieldExamples()) {
    SCOPED_TRACE(example.Label());
    if (CacheFormOf(example.after.OpName())) ExpectExcerptKeepsItsRows(example.after);
  }
  Case scales_by_slot = SmallCase("mxfp4");
  Tensor& scales = scales_by_slot.tensors["kv_scale"];
  scales = Reshaped(scales, {scales.Size(), 1});
  for (const Case& packed :
       {SmallCase("mxfp4"), scales_by_slot, SmallCase("ds-mla"), SmallCase("latent-heads")}) {
    ExpectExcerptKeepsItsRows(packed);
  }
}

// Why a kernel that asks for all but `lacking` cannot take the case; empty if it can.
std::string ReasonToSkip(const Case& source, const std::string& lacking) {
  Abilities variant;
  variant.op = source.OpName();
  variant.parameters = NamesWhere(OpNamed(variant.op).Fields(), &Field::IsParameter);
  std::erase(variant.parameters, lacking);
  std::erase(variant.parameters, "out_" + lacking);
  variant.dtypes = variant.kv_formats = {"bf16", "fp16", "e4m3fn", "e4m3fnuz", "e5m2", "fp8_ds_v4"};
  variant.scales = AllOf<ScaleForm>();
  try {
    ConventionOf(variant.op).LayOut(source, variant, FieldProfile(), CallMode::kFresh);
  } catch (const Inexpressible& reason) {
    return reason.what();
  }
  return "";
}

TEST(EveryField, SkipsAKernelThatLacksIt) {
  NameSet converted;
  for (const FieldExample& example : FieldExamples()) {
    SCOPED_TRACE(example.Label());
    const Field& field = example.field;
    if (field.passing == Passing::kNever || field.passing == Passing::kOptional) continue;
    const std::string reason = ReasonToSkip(example.after, field.name);
    if (reason.empty() && field.passing == Passing::kLaidOut) {
      converted.insert(field.name);
    } else {
      EXPECT_NE(reason.find(Text("'{}'", field.name)), std::string::npos) << reason;
    }
  }
  // The kernel gets these in another form, or is refused when it is loaded.
  EXPECT_EQ(
      converted,
      (NameSet{"block_table",      "ckv_cache", "extra_topk_length", "k",           "k_cache",
               "kpe_cache",        "kv_cache",  "kv_format",         "kv_indices",  "kv_indptr",
               "kv_last_page_len", "kv_scale",  "lse_base",          "lse_sink",    "q",
               "q_nope",           "q_pe",      "seq_lens",          "topk_length", "v",
               "v_cache",          "v_head_dim"}));
}

TEST(EveryField, IsRefusedByAnOpThatDoesNotComputeIt) {
  int refusals = 0;
  for (const Case& small : test::SmallCases()) {
    for (const Field& field : OpNamed(small.OpName()).Fields()) {
      if (field.role != FieldRole::kRefused) continue;
      std::vector<std::string> names = field.synonyms;
      names.push_back(field.name);
      for (const std::string& name : names) {
        Case as_tensor = small;
        Case as_metadata = small;
        as_tensor.tensors[name] = OneFloat(8);
        as_metadata.metadata[name] = "8";
        for (const Case& given : {as_tensor, as_metadata}) {
          const std::string refusal = test::RefusalOf([&] { CheckFields(given); });
          EXPECT_TRUE(refusal.ends_with(Text("takes no '{}'", field.name))) << name << refusal;
          ++refusals;
        }
      }
    }
  }
  EXPECT_GT(refusals, 100);
}

// Nothing else is needed to add a field that a kernel takes as it is.
TEST(NewField, IsDigestedSlicedAndPassedByItsRowAlone) {
  using enum FieldAxis;
  FieldTable fields = {
      SettingField("window", int64_t{-1}),
      {.name = "bias", .axes = {{kTokens, kHeads, kPositions}, {kTokens, kPositions}}}};
  for (Field& field : fields) field.version = 2;
  const auto digest = [&](const Case& source) {
    Digest inputs;
    DigestStoredFields(fields, source, inputs, inputs);
    DigestLaterFields(fields, source, inputs);
    return inputs.Hex();
  };
  Call call;
  Case& source = call.recorded;
  source.metadata["window"] = "-1";
  EXPECT_EQ(digest(source), Digest().Hex());
  EXPECT_NO_THROW(RequirePlainFields(fields, source, {}));
  source.metadata["window"] = "0";
  const std::string windowed = digest(source);
  EXPECT_NE(windowed, Digest().Hex());
  EXPECT_THROW(RequirePlainFields(fields, source, {}), Inexpressible);

  // Of 3 tokens with 4 positions, the last two stay, and the very last loses its first key.
  std::vector<int64_t> values(12);
  std::iota(values.begin(), values.end(), 1);
  source.tensors["bias"] = TensorOfIntegers({3, 4}, values);
  EXPECT_NE(digest(source), windowed);
  CutFields(fields, {{{kTokens, {3, {1, 2}}}, {kHeads, {4, {0}}}}, {0, 1}}, source);
  Abilities variant;
  variant.parameters = {"bias", "window"};
  PassPlainFields(fields, variant, call);
  EXPECT_EQ(call.attributes.at("window"), Attribute(int64_t{0}));
  EXPECT_EQ(ReadIntegers(call.inputs.at(0).tensor, "bias"),
            (std::vector<int64_t>{5, 6, 7, 8, 10, 11, 12, 0}));
}

CaseResult VerifiedWith(const char* small, const std::string& key, const std::string& value,
                        const char* without = "") {
  Case source = SmallCase(small);
  source.metadata.erase(without);
  source.tensors.erase(without);
  source = OpNamed(source.OpName()).Emulate(source, FieldProfile(), {});
  source.metadata[key] = value;
  return VerifyCase(source, FieldProfile(), Tier::kBound, {});
}

TEST(UnreadNames, AreRefusedWithTheRightSpellingIfTheyCouldChangeTheResult) {
  const std::vector<std::array<const char*, 5>> slips = {
      {"paged", "is_causal", "True", "causal", "did you mean 'causal'"},
      {"paged", "casual", "true", "causal", "did you mean 'causal'"},
      {"paged", "Causal", "1", "causal", "did you mean 'causal'"},
      {"paged", "is_causal", "false", "", "keep only 'causal'"},
      {"paged", "softmax_scale", "0.5", "", "keep only 'sm_scale'"},
      {"paged", "lse-bsae", "2", "", "'lse_base'"},
      {"paged", "window_size", "(8, 0)", "", "did you mean 'window_left'"},
      {"chunked", "window_left", "0", "", "takes no 'window_left'"},
      {"paged", "logit_softcap", "30", "", "did you mean 'softcap'"},
      {"sparse", "kv_scale", "0.7", "kv_scale", "'kv_scale' must be given as a tensor"},
      {"sparse", "k_descale", "0.5", "", "keep only 'kv_scale'"},
      {"chunked", "causal", "false", "", "takes no 'causal'"},
      {"write-fp8", "eps", "1e-5", "", "did you mean 'epsilon'"}};
  for (const auto& [small, key, value, without, message] : slips) {
    const CaseResult result = VerifiedWith(small, key, value, without);
    EXPECT_EQ(result.verdict, Verdict::kError) << key;
    EXPECT_NE(result.summary.find(message), std::string::npos) << result.summary;
  }
  Case source = SmallCase("expanded");
  source.tensors["causal"] = IndexList({1});
  EXPECT_EQ(test::RefusalOf([&] { CheckFields(source); }),
            "tensor 'causal' must be given as metadata");
  source = SmallCase("expanded");
  source.tensors["out"] = source.tensors["softmax_lse"] = OneFloat(0);
  EXPECT_NE(test::RefusalOf([&] { CheckFields(source); }).find("did you mean 'lse'"),
            std::string::npos);
}

TEST(UnreadNames, AreListedInANoteIfTheyChangeNothing) {
  const std::vector<std::array<const char*, 2>> remarks = {
      {"is_causal", "True"},      {"softmax_scale", "2.5e-1"}, {"window_size", "(-1, -1)"},
      {"logits_soft_cap", "0.0"}, {"sliding_window", "None"},  {"use_alibi", "false"},
      {"kv_scale", "1.0"},        {"sinks", "true"},           {"seq_len", "7"},
      {"mscale", "1.4"},          {"task", "decode"},          {"kv_lora_rank", "512"}};
  for (const auto& [key, value] : remarks) {
    const CaseResult result = VerifiedWith("paged", key, value);
    EXPECT_EQ(result.verdict, Verdict::kPass) << result.summary;
    EXPECT_NE(Join(result.notes, "").find(Text("no such metadata: '{}'", key)), std::string::npos)
        << key;
  }
}

TEST(NzCache, IsDiagnosedLikeAPlainOne) {
  const Profile profile = LoadProfile("generic");
  const FaultModel& model = AttentionFaultModel();
  const Case plain = test::SmallCases({.keys = 23}).front();
  for (const char* name : {"last-page-len-wrong", "block-table-ignored"}) {
    const Fault& fault = *std::ranges::find(model.List(), name, &Fault::name);
    Case faulty = model.Emulate(plain, {}, profile, VariantsOf(fault).front(), {}).completed;
    Tensor& cache = faulty.tensors["kv_cache"];
    cache = ToNz(cache, {cache.shape[0], cache.shape[2] / 16, cache.shape[1], 16});
    faulty.metadata["kv_layout"] = "nz";
    const CaseResult result = VerifyCase(faulty, profile, Tier::kTight, {});
    ASSERT_EQ(result.verdict, Verdict::kFail) << name;
    const CatalogueMatches matches = model.Diagnose({faulty}, result, profile, {});
    EXPECT_TRUE(std::ranges::any_of(matches.suspects, [&](const Suspect& suspect) {
      return suspect.planted.fault == &fault;
    })) << name;
    ExpectExcerptKeepsItsRows(faulty);
  }
}

}  // namespace
}  // namespace lastbit
