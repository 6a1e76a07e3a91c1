#include "verify/ops/attention/suite/scenario.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "emulator/attention/resolve.h"
#include "emulator/case/placement.h"
#include "verify/ops/attention/suite/layout.h"
#include "verify/ops/attention/suite/rule_fields.h"
#include "verify/ops/attention/suite/second_cache.h"
#include "verify/ops/attention/suite/storage.h"

namespace lastbit::suite {
namespace {

// Within about 1, from a sample of the keys. It uses no exp or log, which differ between machines.
double RoughLse(const AttentionProblem& problem, const Request& request, int head) {
  constexpr int64_t kSample = 48;
  std::vector<int64_t> slots;
  const int64_t last = request.first_token + request.tokens - 1;
  const KeyRange span = problem.visibility.Span(request, last, head);
  for (int64_t i = span.begin; i < span.end; ++i) {
    if (problem.visibility.Masks(last, head, i)) continue;
    if (request.Slot(i) != kNoKey) slots.push_back(request.Slot(i));
  }
  const auto keys = std::ssize(slots);
  if (keys == 0) return 0;
  std::vector<float> query(problem.qk_width);
  std::vector<float> key(problem.qk_width);
  problem.queries.ReadOperands(last * problem.heads + head, Dequantization::kExact, kFp32, query);
  const int64_t count = std::min(keys, kSample);
  std::vector<double> scores;
  for (int64_t i = 0; i < count; ++i) {
    // Runs at the start and at the end: even steps could all meet one group of keys.
    const int64_t slot = slots[i < count / 2 ? i : keys - count + i];
    problem.keys.ReadOperands(slot * problem.kv_heads + head / (problem.heads / problem.kv_heads),
                              Dequantization::kExact, kFp32, key);
    double dot = 0;
    for (int k = 0; k < problem.qk_width; ++k) dot += double{query[k]} * key[k];
    const double score = dot * problem.score.scale;
    const double cap = problem.score.softcap;  // This curve is near enough to tanh.
    scores.push_back(cap > 0 ? score / std::sqrt(1 + score / cap * (score / cap)) : score);
  }
  const double top = *std::max_element(scores.begin(), scores.end());
  double others = -1;  // The top key may be the only one of its kind, so it is not scaled up.
  for (const double score : scores) {
    others += Pow2(static_cast<int>(std::max((score - top) * std::numbers::log2e - 0.5, -60.0)));
  }
  const double sum = 1 + others * static_cast<double>(keys) / static_cast<double>(count);
  return top + std::numbers::ln2 * ExponentOf(sum);
}

// A sink belongs to a head and an LSE to a row, so the heads take the requests in turn.
void AddSinks(const Scenario& scenario, Case& target) {
  const AttentionProblem problem = ResolveAttention(target, {.masks_invalid_indices = true});
  std::vector<const Request*> requests;
  for (const Request& request : problem.requests) {
    const auto holes = std::count(request.page_starts.begin(), request.page_starts.end(), kNoKey);
    if (request.length > holes) requests.push_back(&request);
  }
  if (requests.empty()) requests.push_back(&problem.requests.front());
  Random random(scenario.seed, "sinks");
  // Even a lone head gets a sink that leaves something of the output to check.
  int64_t first_kind = random.Pick({0, 2, 3, 5});
  if (scenario.sinks == Sinks::kInfinite) first_kind = scenario.heads > 1 ? 0 : 1;
  std::vector<float> sinks;
  for (int head = 0; head < scenario.heads; ++head) {
    const double near =
        RoughLse(problem, *requests[head % requests.size()], head) + random.Uniform(-1.5, 2);
    const double highest = scenario.separate && scenario.sinks != Sinks::kInfinite ? 1e6 : INFINITY;
    const std::array<double, 6> extremes = {near,      highest,    near - 30,
                                            -INFINITY, near + 120, near + 6};
    sinks.push_back(static_cast<float>(scenario.sinks >= Sinks::kExtreme
                                           ? extremes[(first_kind + head) % extremes.size()]
                                           : near));
  }
  target.tensors["sinks"] = TensorOfValues(kFp32, {scenario.heads}, sinks);
}

void PlaceSeparateCaches(const Scenario& scenario, Placement& placement) {
  using enum CacheLayout;
  const int64_t heads = scenario.kv_heads;
  const int64_t slots = scenario.page_size;
  const CacheLayout layout = scenario.cache_layout;
  if (layout == kHeadsFirst) placement.cache = {heads * slots, 1, slots};
  if (layout == kSharedRows) placement.cache = {2 * heads * slots, 2 * heads, 2};
  if (layout == kSharedRowsHeadsFirst) placement.cache = {2 * heads * slots, 2, 2 * slots};
  if (layout == kStacked) placement.cache = {2 * slots, 1};
  if (layout == kValuesHeadsFirst) placement.values = {heads * slots, 1, slots};
}

// The codes stay, so each head's scores change a little.
void SpreadQueryScale(const Scenario& scenario, Case& target) {
  const Tensor* one = target.Find("q_scale");
  if (one == nullptr || scenario.scale_form == ScaleForm::kTensor ||
      scenario.scale_form == ScaleForm::kToken) {
    return;
  }
  const int heads = scenario.scale_form == ScaleForm::kHead ? scenario.kv_heads : scenario.heads;
  Random random(scenario.seed, "query scales");
  target.tensors["q_scale"] = TensorOfValues(
      kFp32, {heads}, UnlikeScales(ReadFloats(*one, "q_scale").front(), heads, random));
}

void AddPlacement(const Scenario& scenario, Case& target) {
  Placement placement;
  const int64_t heads = scenario.heads;
  const int64_t tokens = target.Require("q").shape[0];
  if (scenario.query_layout == QueryLayout::kPaddedHeads) placement.query = {heads + 3, 1};
  if (scenario.query_layout == QueryLayout::kHeadMajor) placement.query = {1, tokens};
  if (scenario.query_layout == QueryLayout::kSliced) placement.query = {2 * heads, 2};

  const char* name = scenario.expanded ? "k" : scenario.separate ? "k_cache" : "kv_cache";
  const Shape& cache = target.Require(name).shape;
  if (scenario.separate) PlaceSeparateCaches(scenario, placement);
  if (scenario.interleaved_layers) placement.cache = {3 * cache[1], 1};
  if (scenario.page_boundary > 0 && !scenario.expanded) {
    // The first page stays at 0, where an offset that wraps lands; the rest straddle the boundary.
    const int64_t wanted = scenario.last_page_id > 0 ? scenario.last_page_id + 1 - cache[0]
                                                     : scenario.page_boundary - cache[0] / 3;
    const int64_t first = std::max<int64_t>(wanted, 0);
    for (int64_t page = 0; page < cache[0]; ++page) {
      placement.page_ids.push_back(page == 0 ? 0 : first + page);
    }
    placement.page_count = first + cache[0];
  }
  WritePlacement(placement, target);
}

}  // namespace

int64_t Scenario::Longest() const { return *std::max_element(lengths.begin(), lengths.end()); }

Case BuildCase(const Scenario& scenario) {
  Case built = NewAttentionCase(scenario.Form(), scenario.sm_scale,
                                scenario.IsV4() ? kV4Width : scenario.value_width);
  built.metadata["causal"] = scenario.causal && !scenario.top_k ? "true" : "false";

  const Design design(scenario);
  const size_t requests =
      scenario.kept_requests > 0 ? scenario.kept_requests : scenario.lengths.size();
  const Gains gains = scenario.expanded ? AddExpandedCache(scenario, design, requests, built)
                                        : AddPagedCache(scenario, design, requests, built);

  int64_t rows = 0;
  for (size_t i = 0; i < scenario.lengths.size(); ++i) rows += scenario.Tokens(i) * scenario.heads;
  const size_t width = design.QueryWidth();
  std::vector<float> queries(rows * width);
  Random random(scenario.seed, "queries");
  for (int64_t row = 0; row < rows; ++row) {
    design.Query(row, gains, random, std::span(queries).subspan(row * width, width));
  }
  // Queries that are left out still count toward an fp8 scale, so the kept ones do not change.
  AddOperand("q", "q_scale", scenario.types.query,
             {rows / scenario.heads, scenario.heads, static_cast<int64_t>(width)},
             std::move(queries), built);
  for (size_t i = requests; i < scenario.lengths.size(); ++i) {
    built.tensors["q"].shape[0] -= scenario.Tokens(i);
  }

  SpreadQueryScale(scenario, built);
  if (scenario.fp8_out_range > 0) {
    AddTensorScale("out_scale", scenario.fp8_out_range * gains.latent / kE4m3.Max(), built);
  }
  AddRuleFields(scenario, built);
  if (scenario.sinks != Sinks::kNone) AddSinks(scenario, built);
  if (scenario.top_k && scenario.extra_page_size > 0) AddSecondCache(scenario, built);
  AddPlacement(scenario, built);
  return built;
}

}  // namespace lastbit::suite
