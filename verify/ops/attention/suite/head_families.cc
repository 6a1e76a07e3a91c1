// Keys and values that lie apart: their widths, groups, layouts and scales.
#include <algorithm>
#include <set>

#include "verify/ops/attention/suite/families.h"

namespace lastbit::suite {
namespace {

constexpr int kMlaPrefillWidth = 192;  // With values of 128.

// Within what the kernel supports. Geometries take the types in turn.
Geometry Fitted(const Planner& planner, const Geometry& wanted, size_t turn) {
  const Abilities& kernel = planner.Kernel();
  Scenario heads;
  // The op `attention` takes one KV head to mean one for each head.
  heads.kv_heads = std::max(wanted.kv_heads, planner.Expanded() ? 2 : 1);
  heads.heads = wanted.group * heads.kv_heads;
  planner.FitHeads(heads);
  const bool varies = planner.Separate() || kernel.Takes("v_head_dim") || !kernel.head_dims.empty();
  return {varies ? planner.HeadDim(wanted.width) : kMlaPrefillWidth, heads.heads / heads.kv_heads,
          heads.kv_heads, planner.PageSize(wanted.page_size),
          planner.AllTypes()[turn % planner.AllTypes().size()]};
}

std::string LabelOf(const Planner& planner, const Geometry& geometry) {
  const std::string label = Text("d{}-g{}x{}", geometry.width, geometry.group, geometry.kv_heads);
  return planner.Expanded() ? label : Text("{}-p{}", label, geometry.page_size);
}

void AddNew(const Planner& planner, const Geometry& wanted, std::vector<Geometry>& geometries) {
  const Geometry own = Fitted(planner, wanted, geometries.size());
  const auto same = [&](const Geometry& known) {
    return LabelOf(planner, known) == LabelOf(planner, own);
  };
  if (std::ranges::none_of(geometries, same)) geometries.push_back(own);
}

Draft BeginWith(const Planner& planner, std::string_view family, const Geometry& geometry) {
  Draft draft = planner.Begin(Text("{}-{}", family, LabelOf(planner, geometry)));
  SetGeometry(geometry, draft.scenario);
  draft.scenario.causal = true;
  return draft;
}

// A tile of M rows holds M tokens, M / group whole ones, or rows that end within a token. In each
// request, the last token of the first such tile is the first to see key 128, which starts a tile
// of keys. A bound on the loop that is one short loses that key.
void SetTileEdges(int group, Scenario& scenario) {
  constexpr int64_t kKey = 128;
  std::set<int64_t> last_tokens;
  for (const int64_t rows : {16, 32, 64, 128}) {
    last_tokens.insert({(rows - 1) / group, std::max<int64_t>(rows / group - 1, 0)});
    if (rows * scenario.heads <= 2048) last_tokens.insert(rows - 1);
  }
  for (const int64_t last : last_tokens) {
    scenario.tokens.push_back(last + 2);
    scenario.lengths.push_back(kKey + 2);
  }
}

void AddGeometry(Planner& planner, const Geometry& geometry) {
  // Few keys, so that an error in any one dimension moves the output.
  Draft dense = BeginWith(planner, "decode-dense", geometry);
  dense.scenario.values = Values::kDense;
  dense.scenario.score_range = 1.5;
  dense.scenario.lengths = {2, 5, 33, 1, 150};
  planner.Add(dense, 2);

  Draft decode = BeginWith(planner, "decode", geometry);
  decode.scenario.lengths = {decode.random.Between(1030, 1300), 17, 257, 64};
  if (planner.Kernel().Takes("sinks")) decode.scenario.sinks = Sinks::kNearLse;
  planner.Add(decode, 2);

  // A whole prompt and chunks of others, among decodes.
  Draft mixed = BeginWith(planner, "prefill-mixed", geometry);
  const bool costly = int64_t{mixed.scenario.heads} * geometry.width > 2048;
  const int64_t prompt = mixed.random.Between(1, 30) + (costly ? 128 : 256);
  mixed.scenario.tokens = {1, prompt, 1, 4, costly ? 33 : 131, 1};
  mixed.scenario.lengths = {77, prompt, 400, 133, mixed.random.Between(260, 330), 1};
  planner.Add(mixed, 2);

  Draft edges = BeginWith(planner, "prefill-edges", geometry);
  SetTileEdges(geometry.group, edges.scenario);
  planner.Add(edges, 2);
}

void AddGeometries(Planner& planner) {
  std::vector<Geometry> geometries = Geometries(planner);
  constexpr std::array kWidths = {128, 64, 256, 80, 192, 96, 512};
  for (int group = 1; planner.Full() && group <= 16; ++group) {
    for (const int turn : {0, 1}) {
      AddNew(planner,
             {kWidths[(group + 3 * turn) % kWidths.size()],
              group,
              1 + (group + turn) % 3,
              turn == 0 ? 16 : 64,
              {}},
             geometries);
    }
  }
  // Multi-query models have groups that fill several tiles of rows.
  for (const int group : {20, 32, 71}) {
    if (planner.Full()) AddNew(planner, {64, group, group == 20 ? 2 : 1, 16, {}}, geometries);
  }
  for (const Geometry& geometry : geometries) AddGeometry(planner, geometry);
}

void AddPrefills(Planner& planner) {
  const auto add = [&](const std::string& id, bool causal, std::vector<int64_t> tokens,
                       std::vector<int64_t> lengths, Scores scores = Scores::kRandom) {
    Draft draft = planner.Begin(id);
    Scenario& scenario = draft.scenario;
    scenario.causal = causal;
    scenario.tokens = std::move(tokens);
    scenario.lengths = std::move(lengths);
    scenario.scores = scores;
    scenario.score_range = scores == Scores::kRandom ? 1 : 25;
    if (scores != Scores::kRandom && planner.Kernel().Takes("sinks")) {
      scenario.sinks = Sinks::kNearLse;
    }
    planner.Add(draft, 2);
  };
  add("prefill", true, {200, 65, 129}, {200, 65, 129});
  add("prefill-long", true, {1, 530}, {40, 530});
  add("prefill-whole-tiles", true, {128, 64, 256, 16}, {128, 192, 256, 48});
  add("prefill-with-context", true, {130, 17, 1}, {1100, 300, 2100});
  add("prefill-rising", true, {150, 1}, {290, 70}, Scores::kRising);
  add("prefill-falling", true, {1, 150}, {70, 290}, Scores::kFalling);
  add("prefill-not-causal", false, {140, 1, 70}, {200, 90, 33});
  add("prefill-empty-rows", true, {100, 40}, {30, 90});
}

void AddLayouts(Planner& planner) {
  using enum CacheLayout;
  const std::vector<std::pair<std::string_view, CacheLayout>> layouts = {
      {"heads-first", kHeadsFirst},
      {"shared-rows", kSharedRows},
      {"shared-rows-heads-first", kSharedRowsHeadsFirst},
      {"stacked", kStacked},
      {"values-heads-first", kValuesHeadsFirst}};
  for (const auto& [name, layout] : layouts) {
    Draft draft = planner.Begin(Text("strides-{}", name));
    draft.scenario.cache_layout = layout;
    draft.scenario.lengths = {150, 9, 290};
    if (planner.TakesSeveralQueries() && layout != kSharedRows) draft.scenario.tokens = {1, 3, 20};
    planner.Add(draft, 2);
  }
}

void AddUnequalWidths(Planner& planner) {
  if (!planner.Kernel().Takes("v_head_dim")) return;
  for (const auto& [keys, values] : {std::pair(192, 128), std::pair(64, 128)}) {
    if (planner.HeadDim(keys) != keys) continue;
    Draft draft = planner.Begin(Text("widths-{}-{}", keys, values));
    draft.scenario.key_width = keys;
    draft.scenario.value_width = values;
    draft.scenario.lengths = {77, 3, 300};
    if (planner.TakesSeveralQueries()) draft.scenario.tokens = {1, 1, 40};
    planner.Add(draft, 2);
  }
}

// Scores are exact and rows many, or fp8's rounding would hide a scale that is a little off.
void AddScaleForms(Planner& planner) {
  for (const ScaleForm form : {ScaleForm::kHead, ScaleForm::kQueryHead, ScaleForm::kToken}) {
    for (const Types& types : planner.AllTypes()) {
      const bool fp8_queries = types.query.Bits() == 8;
      if (!planner.Kernel().Takes(form) || FormatNamed(types.cache).Bits() != 8) continue;
      if (form == (fp8_queries ? ScaleForm::kToken : ScaleForm::kQueryHead)) continue;
      for (const bool prefill : {false, true}) {
        Draft draft = planner.Begin(
            Text("scales-{}-{}{}", Name(form), TypesLabel(types), prefill ? "-prefill" : ""));
        Scenario& scenario = draft.scenario;
        scenario.types = types;
        scenario.scale_form = form;
        scenario.scores = Scores::kWhole;
        scenario.lengths = {9, 40, 131, 600};
        if (prefill) scenario.tokens = {9, 1, 70, 2};
        scenario.causal = true;
        planner.Add(draft, 2);
      }
    }
  }
}

void AddFp8Outputs(Planner& planner) {
  if (!planner.Kernel().Takes("out_scale")) return;
  for (const Types& types : planner.AllTypes()) {
    for (const bool clamped : {false, true}) {
      Draft draft =
          planner.Begin(Text("fp8-out-{}{}", TypesLabel(types), clamped ? "-clamped" : ""));
      Scenario& scenario = draft.scenario;
      scenario.types = types;
      scenario.values = clamped ? Values::kDense : Values::kWitness;
      scenario.fp8_out_range = clamped ? 0.83 : 4.3;
      scenario.lengths = {2, 33, 0, 700, 90};
      if (clamped && planner.TakesSeveralQueries()) scenario.tokens = {1, 20};
      planner.Add(draft, 2);
    }
  }
}

}  // namespace

std::vector<Geometry> Geometries(const Planner& planner) {
  const std::vector<Geometry> wanted = {
      {128, 7, 4, 16, {}}, {64, 1, 4, 32, {}},   {80, 5, 2, 16, {}},  {96, 3, 3, 64, {}},
      {256, 2, 2, 32, {}}, {192, 6, 1, 128, {}}, {512, 8, 1, 16, {}}, {128, 16, 2, 64, {}},
      {64, 12, 1, 1, {}},  {64, 8, 8, 16, {}}};
  std::vector<Geometry> geometries;
  for (const Geometry& geometry : wanted) AddNew(planner, geometry, geometries);
  // A short list means that each of its widths is wanted.
  const std::vector<int64_t>& widths = planner.Kernel().head_dims;
  for (size_t i = 0; widths.size() <= wanted.size() && i < widths.size(); ++i) {
    if (std::ranges::count(geometries, widths[i], &Geometry::width) > 0) continue;
    AddNew(planner, {static_cast<int>(widths[i]), 4, 2, 16, {}}, geometries);
  }
  return geometries;
}

void SetGeometry(const Geometry& geometry, Scenario& scenario) {
  scenario.key_width = geometry.width;
  const bool mla = scenario.expanded && geometry.width == kMlaPrefillWidth;
  scenario.value_width = mla ? 128 : geometry.width;
  scenario.kv_heads = geometry.kv_heads;
  scenario.heads = geometry.group * geometry.kv_heads;
  scenario.page_size = geometry.page_size;
  scenario.types = geometry.types;
}

void AddHeadFamilies(Planner& planner) {
  if (planner.Latent()) return;
  AddGeometries(planner);
  if (planner.Expanded()) return;
  AddPrefills(planner);
  AddLayouts(planner);
  AddUnequalWidths(planner);
  AddScaleForms(planner);
  AddFp8Outputs(planner);
}

}  // namespace lastbit::suite
