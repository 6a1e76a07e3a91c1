// The op `chunked_prefill`. Each pass has attention's own budget, and the merge's joins them.
#include <numeric>

#include "emulator/chunked_prefill/chunked_prefill.h"
#include "verify/engine/step.h"
#include "verify/ops/attention/budget/tile_budget.h"
#include "verify/ops/attention/fields.h"
#include "verify/ops/merge/budget.h"
#include "verify/ops/registry.h"
#include "verify/profile/plain_recipe.h"

namespace lastbit {
namespace {

// What one pass may return for one row.
struct PassBudget {
  std::vector<Ball> out;
  Ball lse = {-INFINITY};
};

// [lane][pass]. Every pass has the same tiles, with other keys.
std::vector<std::vector<PassBudget>> PassBudgets(std::span<const AttentionProblem> passes,
                                                 RowTile tile, const Contract& contract, Tier tier,
                                                 int threads) {
  std::vector<std::vector<PassBudget>> budgets(tile.size);
  for (const AttentionProblem& pass : passes) {
    tile.length = 0;
    for (int lane = 0; lane < tile.size; ++lane) {
      tile.visible[lane] = pass.Visible(pass.requests[tile.request], tile.rows[lane] / pass.heads);
      tile.length = std::max(tile.length, tile.visible[lane]);
    }
    if (tile.length == 0) continue;  // An empty chunk changes nothing, so it adds no allowance.
    const TileBudget budget(pass, tile, contract, Dequantization::kExact, tier, threads);
    for (int lane = 0; lane < tile.size; ++lane) {
      PassBudget& own = budgets[lane].emplace_back();
      own.lse = {budget.ReferenceLse(lane), budget.LseAllowance(lane, kFp32).Total()};
      for (int dim = 0; dim < pass.value_width; ++dim) {
        own.out.push_back({budget.Reference(lane, dim), budget.Allowance(lane, dim).Total()});
      }
    }
  }
  return budgets;
}

// The running output is the sum so far over the weight so far. Rounding it moves that sum by u
// times its size, or by the weight times half the smallest subnormal.
Ball RunningOutput(std::span<const PassBudget> passes, const MergeWeights& merged, int dim,
                   const Format& format) {
  Ball sum;
  for (size_t pass = 0; pass < passes.size(); ++pass) {
    sum = sum + merged.weights[pass] * passes[pass].out[dim];
    if (pass == 0) continue;
    sum = WithRelativeError(sum, format.UnitRoundoff());
    sum.radius += format.HalfUlp(0) + kFp32.MinNormal();
  }
  return sum;
}

CaseResult JudgeChunked(const Case& source, const Profile& profile, Tier tier,
                        const Execution& execution, Expectations* kept) {
  RefuseExactTier(tier, "chunked_prefill");
  const Contract& contract = profile.contract;
  const ChunkedProblem problem = ResolveChunked(source, contract.conventions);
  const AttentionProblem& whole = problem.whole;
  const StoredOutputs stored = ResolveOutputs(source, whole);
  std::vector<AttentionProblem> passes;
  for (int64_t pass = 0; pass <= problem.chunks; ++pass) passes.push_back(problem.Pass(pass));

  ElementJudge judge(whole.tokens, whole.heads, kept);
  const std::vector<RowTile> tiles = RowTiles(whole);
  ForEachTask(TileCosts(whole, tiles), execution, [&](int64_t i, int threads) {
    const auto budgets = PassBudgets(passes, tiles[i], contract, tier, threads);
    std::vector<float> out(whole.value_width);
    for (int lane = 0; lane < tiles[i].size; ++lane) {
      const int64_t row = tiles[i].rows[lane];
      std::vector<Ball> lses;
      for (const PassBudget& pass : budgets[lane]) lses.push_back(pass.lse);
      const MergeWeights merged =
          WeighParts(lses, whole.lse_base, problem.chunks, contract.exp_ulps);
      stored.out.ReadElements(row, out);
      for (int dim = 0; dim < whole.value_width; ++dim) {
        judge.Compare({"out", whole.out_format, "dim"}, row, dim, out[dim],
                      RunningOutput(budgets[lane], merged, dim, whole.out_format));
      }
      if (stored.lse.empty()) continue;
      JudgeLse(contract, stored.lse_format, row, stored.lse[row], merged.lse, judge);
    }
  });
  return judge.Result();
}

Case Requests(Draw& draw, const std::vector<int64_t>& contexts, const std::vector<int64_t>& queries,
              double spread, int64_t heads = 2) {
  constexpr int64_t kKeyWidth = 192;
  constexpr int64_t kValueWidth = 128;
  std::vector<int64_t> lengths = contexts;
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] += queries[i];
  const int64_t keys = std::reduce(lengths.begin(), lengths.end());
  heads = draw.Heads(heads);
  Case made;
  made.tensors = {
      {"q", draw.Noise({std::reduce(queries.begin(), queries.end()), heads, kKeyWidth}, spread)},
      {"k", draw.Noise({keys, heads, kKeyWidth}, 1)},
      {"v", draw.Noise({keys, heads, kValueWidth}, 1)},
      {"qo_indptr", OffsetsOf(queries)},
      {"kv_indptr", OffsetsOf(lengths)}};
  made.metadata = {{"sm_scale", "0.1147"}, {"chunk_length", "64"}};
  return made;
}

std::vector<SizedFamily> ChunkedSizes() {
  using enum SuiteSize;
  std::vector<SizedFamily> sizes;
  const auto add = [&](SuiteSize suite, int64_t requests, int64_t most_queries, int64_t longest,
                       int64_t chunk, int64_t heads) {
    const auto make = [=](Draw& draw) {
      std::vector<int64_t> contexts(requests, longest);
      std::vector<int64_t> queries(requests, most_queries);
      for (int64_t i = 0; i + 1 < requests; ++i) {
        contexts[i] = draw.random.Chance(0.2) ? 0 : draw.random.Between(1, longest);
        queries[i] = draw.random.Between(1, most_queries);
      }
      Case made = Requests(draw, contexts, queries, 2, heads);
      made.metadata["chunk_length"] = std::to_string(chunk);
      return made;
    };
    sizes.push_back(
        {suite,
         {Text("batch{}-queries{}-context{}-heads{}", requests, most_queries, longest, heads),
          make}});
  };
  add(kQuick, 1, 131, 128, 128, 1);
  add(kQuick, 33, 3, 70, 32, 1);
  add(kQuick, 2, 4, 2049, 1024, 1);
  add(kQuick, 1, 2, 65, 64, 17);
  add(kFull, 2, 530, 300, 256, 2);
  add(kFull, 133, 5, 130, 64, 2);
  add(kFull, 1, 9, 16385, 4096, 2);
  add(kFull, 2, 3, 1100, 32, 3);
  add(kFull, 1, 17, 100, 48, 128);
  return sizes;
}

// Changes a request's share of the running result or of the pass's own, before they are merged.
using Spoil = void (*)(const AttentionProblem& pass, const Request& request,
                       AttentionOutputs& running, AttentionOutputs& own);

std::function<Case(Planting&)> EachChunk(Spoil spoil) {
  return [spoil](Planting& at) {
    const ChunkedProblem problem = ResolveChunked(at.source, at.profile.contract.conventions);
    const Recipe recipe = RecipeOrPlain(at.profile, problem.whole);
    AttentionOutputs running = ReplayPass(problem.Pass(0), recipe, at.execution);
    for (int64_t index = 1; index <= problem.chunks; ++index) {
      const AttentionProblem pass = problem.Pass(index);
      AttentionOutputs own = ReplayPass(pass, recipe, at.execution);
      for (const Request& request : pass.requests) spoil(pass, request, running, own);
      running = MergePass(problem, std::move(running), std::move(own));
    }
    return WithOutputs(at.source, problem.whole, running);
  };
}

// Sets a request's outputs to 0 and its LSEs to `lse`.
void Clear(const AttentionProblem& pass, const Request& request, float lse,
           AttentionOutputs& state) {
  const int64_t first = request.first_token * pass.heads;
  const int64_t rows = request.tokens * pass.heads;
  std::fill_n(state.lse.begin() + first, rows, lse);
  std::fill_n(state.out.begin() + first * pass.value_width, rows * pass.value_width, 0);
}

std::vector<StepFault> Faults() {
  using enum FaultPlace;
  return {{{"empty-chunk-zeroes", kResults,
            "Overwrites the running result with zeros when a request's context has run out.",
            "Two requests whose contexts take different numbers of chunks."},
           EachChunk([](auto& pass, auto& request, auto& running, auto& /*own*/) {
             if (request.length == 0) Clear(pass, request, 0, running);
           })},
          {{"empty-chunk-finite-lse", kResults,
            "Gives an empty chunk the LSE 0, so that it takes a share of the merge.",
            "The same, with few keys and low scores."},
           EachChunk([](auto& pass, auto& request, auto& /*running*/, auto& own) {
             if (request.length == 0) Clear(pass, request, 0, own);
           })},
          {{"context-ignored", kLayout, "Attends to the new tokens only.",
            "Any request with a cached context."},
           EachChunk([](auto& pass, auto& request, auto& /*running*/, auto& own) {
             Clear(pass, request, -INFINITY, own);
           })}};
}

}  // namespace

Step ChunkedPrefillStep() {
  Step step;
  step.name = "chunked_prefill";
  FieldTable always_causal = UnpassedFields({"causal"});
  always_causal.front().role = FieldRole::kRefused;
  always_causal.front().neutral = true;
  step.fields = JoinFields({BorrowedFields({"q", "k", "v", "qo_indptr", "kv_indptr", "sm_scale"}),
                            {SettingField("chunk_length", int64_t{0})},
                            BorrowedFields({"lse_base", "out", "lse"}),
                            UnpassedFields({"lse_layout"}),
                            always_causal,
                            RefusedScoreRules()});
  step.essential = {{"q"}, {"k"}, {"v"}, {"kv_indptr"}, {"sm_scale"}, {"chunk_length"}};
  step.describe = [](const Case& source, const Profile& profile) -> std::vector<Detail> {
    const ChunkedProblem problem = ResolveChunked(source, profile.contract.conventions);
    return {{"rows", Text("{} of {}", Count(problem.whole.tokens, "token"),
                          Count(problem.whole.heads, "head"))},
            {"context", Text("up to {} of {}", Count(problem.chunks, "chunk"),
                             Count(problem.chunk_length, "key"))}};
  };
  step.emulate = [](const Case& source, const Profile& profile, const Execution& execution) {
    const ChunkedProblem problem = ResolveChunked(source, profile.contract.conventions);
    return WithOutputs(source, problem.whole,
                       ReplayChunked(problem, RecipeOrPlain(profile, problem.whole), execution));
  };
  JudgeAndExpectWith(JudgeChunked, step);
  step.families = {{"ragged",
                    [](Draw& draw) {
                      return Requests(draw, {200, 0, 64, 1}, {5, 7, 1, 3}, 1);
                    }},
                   {"flat",
                    [](Draw& draw) {
                      return Requests(draw, {3, 129}, {2, 17}, 0.1);
                    }},
                   {"peaked",
                    [](Draw& draw) {
                      return Requests(draw, {65, 500}, {9, 4}, 4);
                    }},
                   {"no-context", [](Draw& draw) {
                      return Requests(draw, {0, 0}, {1, 33}, 1);
                    }}};
  step.sizes = ChunkedSizes();
  step.faults = Faults();
  return step;
}

}  // namespace lastbit
