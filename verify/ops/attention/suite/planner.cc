#include "verify/ops/attention/suite/planner.h"

#include <algorithm>
#include <cmath>

#include "emulator/case/limits.h"
#include "verify/ops/attention/suite/design.h"

namespace lastbit::suite {
namespace {

constexpr int kExpandedValueWidth = 128;
constexpr int kExpandedKeyWidth = kExpandedValueWidth + kRopeWidth;

// Most trials of separate caches share these, so that a JIT has little to compile.
constexpr int kUsualHeads = 8;
constexpr int kUsualKvHeads = 2;
constexpr int kUsualPageSize = 16;

std::vector<Types> TypesOf(const Abilities& abilities) {
  std::vector<Types> all;
  for (const std::string& dtype : abilities.dtypes) {
    const Format& query = FormatNamed(dtype);
    for (const std::string& listed : abilities.kv_formats) {
      const std::string cache = listed == "same" ? dtype : listed;
      if (abilities.quantized_needs_bf16 && cache != dtype && query != kBf16) continue;
      const bool v4 = cache == Name(CachePacking::kDsV4);
      // Beside other formats, it has only its own family.
      if (v4 && (query != kBf16 || abilities.kv_formats.size() > 1)) continue;
      const bool packed = v4 || cache == "fp8_ds_mla" || cache == "mxfp4";
      if (packed && abilities.op == Name(CacheForm::kPaged)) continue;
      const bool fits =
          packed ? abilities.op != "attention" && query.Bits() == 16
                 : cache == dtype || (query.Bits() == 16 && FormatNamed(cache).Bits() == 8);
      const auto same = [&](const Types& known) {
        return known.query == query && known.cache == cache;
      };
      if ((fits || (cache == "mxfp4" && query.Bits() == 8)) &&
          std::none_of(all.begin(), all.end(), same)) {
        all.push_back({query, cache});
      }
    }
  }
  if (all.empty())
    Refuse("no query type that the kernel takes goes with a cache format that it takes");
  return all;
}

int64_t Nearest(const std::vector<int64_t>& supported, int64_t wanted) {
  if (supported.empty()) return wanted;
  return *std::min_element(supported.begin(), supported.end(), [&](int64_t a, int64_t b) {
    return std::abs(a - wanted) < std::abs(b - wanted);
  });
}

// Far from every default that a kernel might fall back on, and nearly halfway between two bf16
// numbers, so that rounding it to 16 bits shows.
double AwkwardScale(Random& random) {
  const double near = random.Pick({0.026, 0.055, 0.094, 0.1147, 0.1352, 0.19});
  const double step = 2 * kBf16.HalfUlp(near);
  return (std::floor(near / step) + random.Pick({0.44, 0.56})) * step;
}

}  // namespace

Planner::Planner(const Abilities& abilities, const Contract& contract, SuiteSize size,
                 uint64_t seed)
    : abilities_(abilities),
      contract_(contract),
      size_(size),
      seed_(seed),
      types_(TypesOf(abilities)),
      limits_(std::make_shared<ScenarioLimits>(
          ScenarioLimits{abilities, types_, TakesSeveralQueries()})) {
  if (!Latent() && !abilities.head_dims.empty() && abilities.head_dims.front() < kNarrowestKey) {
    Refuse("the suite needs heads of at least {} values, but --head-dims or the profile names {}",
           kNarrowestKey, abilities.head_dims.front());
  }
}

bool Planner::Paged() const {
  return !Expanded() &&
         (abilities_.Takes("block_table") || abilities_.Takes("kv_indices") || !TakesTopK());
}

bool Planner::TakesSeveralQueries() const {
  return abilities_.Takes("qo_indptr") && abilities_.Takes("causal");
}

int Planner::Heads(int64_t wanted) const {
  return static_cast<int>(Nearest(abilities_.heads, Separate() ? kUsualHeads : wanted));
}

int Planner::HeadDim(int64_t wanted) const {
  return static_cast<int>(Nearest(abilities_.head_dims, wanted));
}

void Planner::FitHeads(Scenario& scenario) const {
  const int64_t group = std::max(scenario.heads / scenario.kv_heads, 1);
  std::vector<int64_t> kv_counts = abilities_.kv_heads;
  for (int64_t count = 1; abilities_.kv_heads.empty() && count <= kMostHeads; ++count) {
    kv_counts.push_back(count);
  }
  // Distances, and then the pair.
  std::optional<std::array<int64_t, 4>> best;
  for (const int64_t kv_heads : kv_counts) {
    const auto consider = [&](int64_t heads) {
      const std::array own = {std::abs(heads / kv_heads - group),
                              std::abs(kv_heads - scenario.kv_heads), heads, kv_heads};
      if (heads % kv_heads == 0 && (!best || own < *best)) best = own;
    };
    if (abilities_.heads.empty()) consider(group * kv_heads);
    for (const int64_t heads : abilities_.heads) consider(heads);
  }
  if (!best) Refuse("none of the kernel's KV head counts divides one of its head counts");
  scenario.heads = static_cast<int>((*best)[2]);
  scenario.kv_heads = static_cast<int>((*best)[3]);
}

int64_t Planner::PageSize(int64_t wanted) const { return Nearest(abilities_.page_sizes, wanted); }

Draft Planner::Begin(const std::string& id) const {
  Draft draft{id, Random(seed_, id), {}};
  Random& random = draft.random;
  Scenario& scenario = draft.scenario;
  scenario.seed = random.Bits();
  scenario.expanded = Expanded();
  scenario.value_width = Expanded() ? kExpandedValueWidth : kLatentWidth;
  scenario.types = random.Pick(types_);
  scenario.heads = Heads(Expanded() ? 2 : 16);
  scenario.page_size = PageSize(random.Pick({1, 16, 16, 32, 64, 64, 128}));
  scenario.causal = random.Chance(0.5);
  scenario.sm_scale = AwkwardScale(random);
  scenario.unused = random.Pick({Unused::kNan, Unused::kDecoy});
  scenario.separate_scales = random.Chance(0.7) && abilities_.Takes("kpe_scale");
  scenario.top_k = !Expanded() && !Paged();
  scenario.holes = random.Pick({Holes::kAtEnd, Holes::kAtEnd, Holes::kAnywhere, Holes::kLeading});
  if (Separate()) {
    scenario.separate = true;
    scenario.kv_heads = kUsualKvHeads;
    scenario.page_size = PageSize(kUsualPageSize);
  }
  if (scenario.IsV4() && abilities_.Takes("extra_kv_cache")) {
    scenario.extra_page_size = random.Pick({0, 2, 64, 64});
  }
  return draft;
}

std::string Planner::Obstacle(const Scenario& scenario) const {
  const auto lacks = [](std::string_view name) { return Text("the kernel takes no '{}'", name); };
  const bool several = std::any_of(scenario.tokens.begin(), scenario.tokens.end(),
                                   [](int64_t tokens) { return tokens > 1; });
  if (scenario.sinks != Sinks::kNone && !abilities_.Takes("sinks")) return lacks("sinks");
  if (scenario.top_k && !TakesTopK()) return lacks("topk_indices");
  if (scenario.top_k && scenario.holes == Holes::kPastLength && !abilities_.Takes("topk_length")) {
    return lacks("topk_length");
  }
  if (several && !scenario.top_k && !TakesSeveralQueries()) {
    return lacks(abilities_.Takes("qo_indptr") ? "causal" : "qo_indptr");
  }
  if (Latent() && scenario.kv_heads > 1 &&
      std::ranges::count(AllNames<CachePacking>(), scenario.types.cache) > 0) {
    return "a packed cache has one KV head";
  }
  if (Latent() && !scenario.IsV4() && scenario.value_width != kLatentWidth &&
      !abilities_.Takes("v_head_dim")) {
    return lacks("v_head_dim");
  }
  const bool strided = scenario.query_layout != QueryLayout::kPacked ||
                       scenario.interleaved_layers || scenario.cache_layout != CacheLayout::kPacked;
  return strided && !abilities_.strides ? "the kernel takes only packed tensors" : "";
}

void Planner::FitStorage(Scenario& scenario) const {
  if (scenario.IsV4()) scenario.value_width = kV4Latent;
  if (Separate() && scenario.key_width == 0) {
    // Each type has one width, and other page sizes have one type.
    if (scenario.page_size != PageSize(kUsualPageSize)) scenario.types = types_.front();
    scenario.key_width = scenario.value_width = HeadDim(scenario.types.query == kFp16 ? 64 : 128);
    if (scenario.Longest() > 16384) {  // A plain kernel copies the keys for every head.
      scenario.heads = kUsualHeads / kUsualKvHeads;
      scenario.kv_heads = 1;
    }
  }
  if (Expanded() && scenario.key_width == 0 && HeadDim(kExpandedKeyWidth) != kExpandedKeyWidth) {
    scenario.key_width = scenario.value_width = HeadDim(kExpandedKeyWidth);
  }
  if (scenario.key_width > 0) {
    scenario.separate_scales = abilities_.Takes("k_scale") && abilities_.Takes("v_scale");
  }
  if (Separate() || !abilities_.kv_heads.empty()) FitHeads(scenario);
}

// Released ids keep their inputs.
std::string Planner::IdSuffix() const {
  const int width = HeadDim(kExpandedKeyWidth);
  std::string suffix = Expanded() && width != kExpandedKeyWidth ? Text("+width{}", width) : "";
  const std::vector<int64_t>& counts = abilities_.kv_heads;
  if (!Separate() && !counts.empty() && (Expanded() || counts.front() > 1)) suffix += "+kv-heads";
  return suffix;
}

void Planner::Fit(Scenario& scenario) const {
  if (!abilities_.Takes("causal")) scenario.causal = false;
  if (contract_.reads_page_tail) scenario.unused = Unused::kDecoy;
  if (scenario.expanded && scenario.kv_heads == 1 && scenario.Longest() <= 8192) {
    scenario.kv_heads = scenario.heads;
  }
  FitStorage(scenario);
  // Dequantised values and the queries that make up for them must fit the narrower type.
  if (scenario.types.query != kBf16)
    scenario.magnitude = std::clamp(scenario.magnitude, 0x1p-4, 0x1p10);
  if (scenario.types.query != kBf16 && scenario.types.cache != "fp16") {
    scenario.magnitude = std::min(scenario.magnitude, 4.0);
  }
}

void Planner::Add(const Draft& draft) {
  Add(draft.id, {draft.scenario}, CallMode::kFresh, Agreement::kNone);
}

void Planner::Add(const Draft& draft, int edition) {
  Add(draft.id, {draft.scenario}, CallMode::kFresh, Agreement::kNone).edition = edition;
}

Trial& Planner::Add(const std::string& id, std::vector<Scenario> calls, CallMode mode,
                    Agreement agreement, std::string excuse) {
  Trial& trial = trials_.emplace_back();
  trial.id = id + IdSuffix();
  // No kernel of an earlier release had these suites.
  if (Separate() || types_.front().cache == Name(CachePacking::kDsV4)) trial.edition = 2;
  trial.mode = mode;
  trial.agreement = agreement;
  trial.excuse = std::move(excuse);
  for (Scenario& call : calls) {
    Fit(call);
    trial.skipped_because = Obstacle(call);
    if (!trial.skipped_because.empty()) return trial;
  }
  trial.adjust = [first = calls.front(), limits = limits_](const Adjustments& adjustments) {
    const std::optional<Scenario> adjusted = Adjusted(first, adjustments, *limits);
    return adjusted ? std::optional(BuildCase(*adjusted)) : std::nullopt;
  };
  trial.make = [id = trial.id, calls = std::move(calls)] {
    std::vector<Case> cases;
    for (const Scenario& call : calls) {
      cases.push_back(BuildCase(call));
      cases.back().name = id;
    }
    return cases;
  };
  return trial;
}

void Planner::Add(Trial trial) { trials_.push_back(std::move(trial)); }

}  // namespace lastbit::suite
