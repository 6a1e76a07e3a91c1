// The op `mla_layer`.
#include <numeric>

#include "emulator/case/arrays.h"
#include "verify/engine/element_judge.h"
#include "verify/engine/step.h"
#include "verify/ops/attention/attention_op.h"
#include "verify/ops/attention/expectations.h"
#include "verify/ops/attention/fields.h"
#include "verify/ops/layer/budget.h"
#include "verify/ops/registry.h"
#include "verify/profile/plain_recipe.h"

namespace lastbit {
namespace {

Shape OutShape(const LayerProblem& problem) {
  return {problem.attention.tokens, problem.attention.heads, problem.w_uv.outputs};
}

CaseResult JudgeUnder(Dequantization form, const LayerProblem& problem, std::span<const float> out,
                      const Contract& contract, Tier tier, int threads, Expectations* kept) {
  const AttentionProblem& attention = problem.attention;
  ElementJudge judge(attention.tokens, attention.heads, kept);
  for (const Request& request : attention.requests) {
    if (request.tokens == 0) continue;
    const int64_t end = request.first_token + request.tokens;
    ParallelFor(attention.heads, threads, [&](int64_t head) {
      const LayerBudget budget(problem, request, form, static_cast<int>(head), contract, tier);
      for (int64_t token = request.first_token; token < end;) {
        for (const std::vector<Ball>& expected :
             budget.Outputs(token, std::min(token + budget.TokensAtOnce(), end))) {
          const int64_t row = token * attention.heads + head;
          const bool excuses_nan = contract.empty_rows_nan && budget.KeysSeenBy(token) == 0;
          for (int64_t dim = 0; dim < std::ssize(expected); ++dim) {
            const float kernel = out[row * std::ssize(expected) + dim];
            if (excuses_nan && std::isnan(kernel)) continue;
            judge.Compare({"out", problem.out_format, "dim"}, row, dim, kernel, expected[dim]);
          }
          ++token;
        }
      }
    });
  }
  return judge.Result();
}

CaseResult JudgeLayer(const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution, Expectations* kept) {
  RefuseExactTier(tier, "mla_layer");
  const LayerProblem problem = ResolveLayer(source, profile.contract.conventions);
  const std::vector<float> out =
      ReadFloats(Shaped(source, "out", OutShape(problem), "tokens, heads, width"), "out");
  CaseResult best;
  for (const Dequantization form : DequantizationsToTry(profile.contract, problem.attention)) {
    CaseResult result =
        JudgeUnder(form, problem, out, profile.contract, tier, execution.threads, kept);
    if (problem.attention.keys.IsScaled()) result.dequantization = Name(form);
    if (best.verdict == Verdict::kError || result.worst_ratio < best.worst_ratio) best = result;
    if (best.verdict != Verdict::kFail) break;
  }
  return best;
}

Case Emulate(const Case& source, const Profile& profile, const Execution& execution) {
  const LayerProblem problem = ResolveLayer(source, profile.contract.conventions);
  Case emulated = source;
  StoreFloats(emulated, "out", problem.out_format, OutShape(problem),
              ReplayLayer(problem, RecipeOrPlain(profile, problem.attention), execution));
  return emulated;
}

// Short rows and spread scores, so that outputs do not cancel to the size of their allowance.
Case Requests(Draw& draw, const std::vector<int64_t>& lengths, const std::vector<int64_t>& queries,
              LayerPath path, int64_t heads = 2) {
  heads = draw.Heads(heads);
  const int64_t page_size = draw.PageSize(16);
  const int64_t tokens = std::reduce(queries.begin(), queries.end());
  Case made;
  made.tensors = {{"q_nope", draw.Noise({tokens, heads, 128}, 1)},
                  {"q_pe", draw.Noise({tokens, heads, 64}, 1)},
                  {"w_uk", draw.Noise({heads, 128, 512}, 0.044)},
                  {"w_uv", draw.Noise({heads, 512, 128}, 0.044)},
                  {"kv_cache", draw.Noise({PagesFor(lengths, page_size), page_size, 576}, 1)},
                  {"block_table", draw.ShuffledTable(lengths, page_size)},
                  {"seq_lens", ListOf(lengths)},
                  {"qo_indptr", OffsetsOf(queries)}};
  made.metadata = {{"sm_scale", "0.1147"}, {"path", std::string(Name(path))}};
  if (tokens > std::ssize(queries)) made.metadata["causal"] = "true";
  return made;
}

std::vector<SizedFamily> LayerSizes() {
  using enum SuiteSize;
  std::vector<SizedFamily> sizes;
  const auto add = [&](SuiteSize suite, int64_t requests, int64_t queries, int64_t longest,
                       int64_t heads) {
    const auto make = [=](Draw& draw) {
      std::vector<int64_t> lengths(requests, longest);
      for (int64_t i = 0; i + 1 < requests; ++i) lengths[i] = draw.random.Between(queries, longest);
      return Requests(draw, lengths, std::vector(requests, queries),
                      queries > 2 ? LayerPath::kExpanded : LayerPath::kAbsorbed, heads);
    };
    sizes.push_back(
        {suite,
         {Text("batch{}-queries{}-keys{}-heads{}", requests, queries, longest, heads), make}});
  };
  add(kQuick, 1, 1, 33, 17);
  add(kQuick, 33, 1, 20, 1);
  add(kQuick, 3, 2, 65, 3);
  add(kQuick, 1, 67, 67, 1);
  add(kFull, 2, 1, 17, 128);
  add(kFull, 133, 1, 20, 2);
  add(kFull, 2, 1, 513, 2);
  add(kFull, 9, 4, 40, 5);
  add(kFull, 2, 131, 200, 2);
  return sizes;
}

}  // namespace

Step LayerStep() {
  Step step;
  step.name = "mla_layer";
  step.fields = JoinFields({TensorFields(FieldRole::kOperand, {"w_uk", "w_uv"}),
                            BorrowedFields({"q_nope", "q_pe", "kv_cache", "ckv_cache", "kpe_cache",
                                            "kv_scale", "ckv_scale", "kpe_scale", "block_table",
                                            "seq_lens", "qo_indptr", "kv_indptr", "kv_indices",
                                            "kv_last_page_len", "topk_indices", "topk_length"}),
                            BorrowedFields({"sm_scale", "causal", "kv_format", "kv_layout", "out"}),
                            {SettingField("path", "absorbed", {}, Passing::kOptional)},
                            UnpassedFields({"page_ids", "page_count"}),
                            RefusedScoreRules()});
  SetAxes(step.fields, {"w_uk", "w_uv"}, {{FieldAxis::kHeads}});
  step.essential = {{"q_nope"},  {"q_pe"}, {"w_uk"}, {"w_uv"}, {"kv_cache", "ckv_cache"},
                    {"sm_scale"}};
  step.describe = [](const Case& source, const Profile& profile) -> std::vector<Detail> {
    const LayerProblem problem = ResolveLayer(source, profile.contract.conventions);
    return {{"rows", Text("{} of {}", Count(problem.attention.tokens, "token"),
                          Count(problem.attention.heads, "head"))},
            {"widths", Text("{} + {} in, {} latent, {} out", problem.w_uk.inputs,
                            problem.rope_width, problem.w_uk.outputs, problem.w_uv.outputs)},
            {"path", std::string(Name(problem.path))}};
  };
  step.emulate = Emulate;
  JudgeAndExpectWith(JudgeLayer, step);
  step.expect = [of_one_form = step.expect](const Case& source, Profile profile,
                                            const ExpectationSettings& settings,
                                            const Execution& execution) {
    const std::optional<Dequantization> form = FormToExpect(
        source, ResolveLayer(source, profile.contract.conventions).attention, profile.contract,
        settings, [&](Tier tier) { return JudgeLayer(source, profile, tier, execution, nullptr); });
    if (form) profile.contract.dequantization = {*form};
    Expectations found = of_one_form(source, profile, settings, execution);
    found.form = form;
    return found;
  };
  step.pages_read = [](const Case& source, const Profile& profile) {
    return PagesReadIn(ResolveLayer(source, profile.contract.conventions).attention);
  };
  step.families = {{"decode",
                    [](Draw& draw) {
                      return Requests(draw, {1, 17, 0, 100}, {1, 1, 1, 1}, LayerPath::kAbsorbed);
                    }},
                   {"prefill", [](Draw& draw) {
                      return Requests(draw, {6, 40}, {6, 3}, LayerPath::kExpanded);
                    }}};
  step.sizes = LayerSizes();
  step.faults = {
      {{"layer-scale-of-absorbed-width", FaultPlace::kRecipe,
        "Scales scores by the absorbed width, 576, although the model's heads are 192 wide.",
        "Scores whose deviation is 1 or more."},
       [](Planting& at) {
         at.source.metadata["sm_scale"] = Text("{}", 1.0 / 24);
         return at.correct(at.source);
       }},
      {{"layer-matrices-swapped", FaultPlace::kLayout,
        "Takes W_UK and W_UV from the wrong halves of their joint matrix.", "Any inputs."},
       [](Planting& at) {
         const Tensor w_uk = at.source.Require("w_uk");
         const Tensor w_uv = at.source.Require("w_uv");
         if (w_uk.Rank() == 3 && Transposed(w_uk, 1, 2).shape == w_uv.shape) {
           at.source.tensors["w_uk"] = Transposed(w_uv, 1, 2);
           at.source.tensors["w_uv"] = Transposed(w_uk, 1, 2);
         }
         return at.correct(at.source);
       }}};
  return step;
}

}  // namespace lastbit
