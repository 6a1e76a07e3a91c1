#include "verify/ops/attention/suite/adjust.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "emulator/case/limits.h"
#include "support/text.h"

namespace lastbit::suite {
namespace {

// Of a whole call, so that a probe takes no longer than the suite's largest trials.
constexpr int64_t kMostProbedKeys = 300'000;
constexpr int64_t kMostProbedScores = 1 << 26;

bool IsListed(const std::vector<int64_t>& supported, int64_t value) {
  return supported.empty() || std::ranges::count(supported, value) > 0;
}

// Returns false if it is none of the options that can be taken out.
bool Remove(std::string_view name, Scenario& scenario) {
  Rules& rules = scenario.rules;
  const std::map<std::string_view, std::function<void()>> removals = {
      {"sinks", [&] { scenario.sinks = Sinks::kNone; }},
      {"window", [&] { rules.window_left = kNoWindow; }},
      {"right window", [&] { rules.window_right = kNoWindow; }},
      {"softcap", [&] { rules.softcap = 0; }},
      {"alibi",
       [&] {
         rules.steepest_slope = 0;
         rules.usual_slopes = false;
       }},
      {"bias", [&] { rules.bias = Bias::kNone; }},
      {"mask", [&] { rules.mask = Mask::kNone; }},
      {"chunk", [&] { rules.chunk = 0; }},
      {"top-left", [&] { rules.top_left = false; }},
      {"topk_length", [&] { scenario.holes = Holes::kAtEnd; }},
      {"second cache", [&] { scenario.extra_page_size = 0; }},
      {"fp8 output", [&] { scenario.fp8_out_range = 0; }},
      {"many scales", [&] { scenario.scale_form = ScaleForm::kTensor; }},
      {"page 0", [&] { scenario.page_order = PageOrder::kShuffledInside; }},
      {"q strides", [&] { scenario.query_layout = QueryLayout::kPacked; }},
      {"kv strides",
       [&] {
         scenario.cache_layout = CacheLayout::kPacked;
         scenario.interleaved_layers = false;
       }},
      {"infinite sink", [&] { scenario.sinks = std::min(scenario.sinks, Sinks::kNearLse); }},
      {"nan", [&] {
         scenario.unused = Unused::kDecoy;
         rules.unseen = std::min(rules.unseen, Unseen::kDecoys);
       }}};
  const auto found = removals.find(name);
  if (found != removals.end()) found->second();
  return found != removals.end();
}

bool SetTypes(std::string_view name, bool wanted, const ScenarioLimits& limits,
              Scenario& scenario) {
  const auto has = [&](const Types& types) {
    if (name == "quantised") return types.cache != "bf16" && types.cache != "fp16";
    return name == Text("queries {}", types.query.name) || name == "cache " + types.cache;
  };
  const auto found = std::ranges::find(limits.types, wanted, has);
  if (found == limits.types.end() || scenario.IsV4()) return false;
  scenario.types = *found;
  return true;
}

bool SetHeads(int64_t heads, int64_t kv_heads, const Abilities& kernel, Scenario& scenario) {
  if (heads < 1 || kv_heads < 1 || heads > kMostHeads || heads % kv_heads != 0) return false;
  if (!IsListed(kernel.heads, heads)) return false;
  if (kv_heads != scenario.kv_heads && !IsListed(kernel.kv_heads, kv_heads)) return false;
  scenario.heads = static_cast<int>(heads);
  scenario.kv_heads = static_cast<int>(kv_heads);
  return true;
}

bool SetWidth(int64_t width, const Abilities& kernel, Scenario& scenario) {
  const std::vector<int64_t> usual = {64, 80, 96, 128, 192, 256, 512};
  if (scenario.key_width == 0 ||
      !IsListed(kernel.head_dims.empty() ? usual : kernel.head_dims, width))
    return false;
  if (scenario.value_width == scenario.key_width) scenario.value_width = static_cast<int>(width);
  scenario.key_width = static_cast<int>(width);
  return true;
}

void SetRequests(int64_t count, Scenario& scenario) {
  const std::vector<int64_t> lengths = scenario.lengths;
  if (scenario.top_k) scenario.tokens = {1};
  scenario.lengths.clear();
  for (int64_t i = 0; i < count; ++i) scenario.lengths.push_back(lengths[i % lengths.size()]);
}

bool SetCount(std::string_view name, int64_t count, const ScenarioLimits& limits,
              Scenario& scenario) {
  const Abilities& kernel = limits.kernel;
  const int64_t group = scenario.heads / scenario.kv_heads;
  const bool one_to_one = scenario.expanded && group == 1;
  const bool has_kv_heads = scenario.separate || scenario.kv_heads > 1;
  if (count < 0) return false;
  if (name == "heads")
    return SetHeads(count, one_to_one ? count : scenario.kv_heads, kernel, scenario);
  if (name == "group")
    return has_kv_heads && SetHeads(count * scenario.kv_heads, scenario.kv_heads, kernel, scenario);
  if (name == "kv heads") return has_kv_heads && SetHeads(count * group, count, kernel, scenario);
  if (name == "width") return SetWidth(count, kernel, scenario);
  if (name == "keys") {
    std::ranges::fill(scenario.lengths, count);
  } else if (name == "pages" && !scenario.top_k) {
    std::ranges::fill(scenario.lengths,
                      std::max<int64_t>(count * scenario.page_size - scenario.page_size / 4, 0));
  } else if (name == "queries" && count > 0 && (count == 1 || limits.several_queries)) {
    scenario.tokens = {count};
  } else if (name == "requests" && count > 0) {
    SetRequests(count, scenario);
  } else if (name == "page size" && count > 0 && IsListed(kernel.page_sizes, count)) {
    scenario.page_size = count;
  } else if (name == "window_left" && scenario.rules.window_left != kNoWindow) {
    scenario.rules.window_left = count;
  } else if (name == "page id" && scenario.page_boundary > 0) {
    scenario.last_page_id = count;
  } else {
    return false;
  }
  return true;
}

bool Set(std::string_view name, double value, const ScenarioLimits& limits, Scenario& scenario) {
  if (value == 0 && Remove(name, scenario)) return true;
  if (name == "quantised" || name.starts_with("queries ") || name.starts_with("cache "))
    return SetTypes(name, value != 0, limits, scenario);
  if (name == "causal" && limits.kernel.Takes("causal") && !scenario.top_k) {
    scenario.causal = value != 0;
  } else if (name == "partial page" && scenario.page_size > 1) {
    const int64_t size = scenario.page_size;
    for (int64_t& length : scenario.lengths)
      length = std::max((length + size - 1) / size * size, size) - (value != 0 ? 1 : 0);
  } else if (name == "witness" || name == "dense") {
    scenario.values = name == "dense" ? Values::kDense : Values::kWitness;
    scenario.scores = name == "dense" ? Scores::kRandom : Scores::kUniform;
    scenario.score_range = name == "dense" ? 1 : 2;
  } else if (name == "top score") {
    scenario.score_offset = value - scenario.score_range / 2;
  } else if (name == "score spread") {
    scenario.score_range = value;
  } else if (name == "value size" && value > 0) {
    scenario.magnitude = value / 2.5;  // The design's values lie about there.
  } else if (name == "sm_scale" && value > 0) {
    scenario.sm_scale = value;
  } else {
    return SetCount(name, std::llround(value), limits, scenario);
  }
  return true;
}

}  // namespace

std::optional<Scenario> Adjusted(Scenario scenario, const Adjustments& adjustments,
                                 const ScenarioLimits& limits) {
  if (scenario.kept_requests > 0) scenario.lengths.resize(scenario.kept_requests);
  scenario.kept_requests = 0;
  for (const auto& [name, value] : adjustments) {
    if (!Set(name, value, limits, scenario)) return std::nullopt;
  }
  int64_t scores = 0;
  for (size_t i = 0; i < scenario.lengths.size(); ++i)
    scores += scenario.lengths[i] * scenario.Tokens(i) * scenario.heads;
  const int64_t keys = std::reduce(scenario.lengths.begin(), scenario.lengths.end());
  if (keys > kMostProbedKeys || scores > kMostProbedScores) return std::nullopt;
  return scenario;
}

}  // namespace lastbit::suite
