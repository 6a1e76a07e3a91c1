// Windows, chunks, masks, soft caps, ALiBi and bias. A kernel gets only the trials of the fields
// that it takes, and not even skipped ones of the others.
#include <algorithm>
#include <functional>

#include <tuple>
#include "verify/engine/pairwise.h"
#include "verify/ops/attention/suite/families.h"

namespace lastbit::suite {
namespace {

using Counts = std::vector<int64_t>;

// A JIT may compile a kernel anew for each window, so `quick` comes back to these.
constexpr int64_t kShortWindow = 16;
constexpr int64_t kLongWindow = 127;
constexpr double kUsualCap = 30;
constexpr double kSmallCap = 2.5;

class RuleFamilies {
 public:
  explicit RuleFamilies(Planner& planner) : planner_(planner) {}

  void AddAll() {
    if (Takes("window_left")) AddWindows();
    if (Takes("window_left")) AddWindowNumbers();
    AddOtherBands();
    AddBandsBeforeTheKeys();
    if (Takes("mask")) AddMasks();
    if (Takes("softcap")) AddCaps();
    if (Takes("alibi_slopes")) AddAlibi();
    if (Takes("bias")) AddBiases();
    AddGeometries();
    AddCrossed();
    AddRepeats();
  }

 private:
  // Top-k lists have no positions.
  bool Takes(std::string_view field) const {
    const bool has_positions = planner_.Paged() || planner_.Expanded();
    return planner_.Kernel().Takes(field) && (has_positions || field == "softcap");
  }

  // Causal, in the plainest types, with scores so alike that every key counts.
  Draft Begin(const std::string& id, Counts tokens, Counts lengths) const {
    Draft draft = planner_.Begin(id);
    Scenario& scenario = draft.scenario;
    scenario.types = TypesPreferring(planner_, kBf16);
    scenario.page_size = planner_.PageSize(16);
    scenario.causal = true;
    scenario.scores = Scores::kUniform;
    scenario.score_range = 2;
    scenario.rules.unseen = Unseen::kDecoys;
    SetBatch(std::move(tokens), std::move(lengths), scenario);
    return draft;
  }

  void SetBatch(Counts tokens, Counts lengths, Scenario& scenario) const {
    if (!planner_.TakesSeveralQueries() || scenario.top_k) tokens = {1};
    // A latent row is wide, and many queries bring rows enough.
    if (planner_.Latent() && std::ranges::max(tokens) > 8) {
      scenario.heads = planner_.Heads(4);
    }
    scenario.tokens = std::move(tokens);
    scenario.lengths = std::move(lengths);
  }

  Draft Decode(const std::string& id) const { return Begin(id, {1}, {1, 40, 129, 333}); }
  // A first prefill, a later chunk of one, drafts and a decode.
  Draft Mixed(const std::string& id) const {
    return Begin(id, {70, 35, 1, 4}, {70, 291, 200, 131});
  }

  void Add(Draft draft, int edition = 2) {
    Unseen& unseen = draft.scenario.rules.unseen;
    if (unseen == Unseen::kNan && planner_.Promised().reads_unseen_keys) unseen = Unseen::kDecoys;
    Scenario& scenario = draft.scenario;
    if (scenario.types.query != kBf16) {  // Its queries must fit a narrower type.
      scenario.score_range = std::min(scenario.score_range, 400.0);
      scenario.score_offset = std::clamp(scenario.score_offset, -4000.0, 4000.0);
    }
    planner_.Add(draft, edition);
  }

  // Kernels have one path for a batch of decodes, and another for any other.
  void AddBoth(const std::string& id, const std::function<void(Scenario&)>& change) {
    std::vector drafts = {Decode(id + "-decode")};
    if (planner_.TakesSeveralQueries()) drafts.push_back(Mixed(id + "-prefill"));
    for (Draft& draft : drafts) {
      change(draft.scenario);
      Add(draft);
    }
  }

  void AddWindows() {
    Counts windows = {0, 1, 15, kShortWindow, 33, 64, kLongWindow, 256};
    if (planner_.Full()) {
      windows.insert(windows.end(),
                     {2, 7, 17, 31, 32, 47, 63, 65, 128, 129, 255, 257, 511, 512, 1023});
    }
    for (const int64_t window : windows) {
      // The first key that is seen lies on each side of each edge of a page or a tile.
      Counts lengths = {1, window + 1, std::max<int64_t>(window, 2)};
      for (const int64_t first : {1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129}) {
        lengths.push_back(first + window + 1);
      }
      Draft decode = Begin(Text("window-{}-decode", window), {1}, lengths);
      decode.random.Shuffle(decode.scenario.lengths);
      decode.scenario.rules.window_left = window;
      Add(decode);
      if (!planner_.TakesSeveralQueries()) continue;
      Draft prefill = Begin(Text("window-{}-prefill", window), {window + 40, 1, 67, 3},
                            {window + 40, window + 90, window + 200, window + 66});
      prefill.scenario.rules.window_left = window;
      Add(prefill);
    }
    for (const int64_t size : {1, 48, 256}) {
      if (planner_.Expanded() || planner_.PageSize(size) != size) continue;
      Draft draft =
          Begin(Text("window-pages-{}", size), {1, 1, 1, 5, 1},
                {size + kLongWindow, size + kLongWindow + 1, size + kLongWindow + 2, 700, 99});
      draft.scenario.page_size = size;
      draft.scenario.rules.window_left = kLongWindow;
      Add(draft);
    }
    // Whole splits lie behind the window.
    for (const int64_t window : {kLongWindow, int64_t{1024}}) {
      Draft draft = Begin(Text("window-{}-long", window), {1}, {4300, 1030, 2177});
      draft.scenario.rules.window_left = window;
      Add(draft);
    }
    if (!planner_.TakesSeveralQueries()) return;
    Draft open = Mixed("window-not-causal");
    open.scenario.causal = false;
    open.scenario.rules.window_left = kShortWindow;
    Add(open);
  }

  void AddWindowNumbers() {
    const auto add = [&](const char* name, const std::function<void(Scenario&)>& change) {
      AddBoth(Text("window-{}", name), [&](Scenario& scenario) {
        scenario.rules.window_left = kShortWindow;
        change(scenario);
      });
    };
    add("nan", [](Scenario& scenario) { scenario.rules.unseen = Unseen::kNan; });
    // Hidden keys would set the maximum, or outweigh a finite mask.
    add("margin", [](Scenario& scenario) {
      scenario.scores = Scores::kStrongDecoys;
      scenario.score_range = 15000;
    });
    add("offset", [](Scenario& scenario) { scenario.score_offset = -13000; });
    if (!planner_.Kernel().Takes("sinks")) return;
    add("sinks", [](Scenario& scenario) { scenario.sinks = Sinks::kNearLse; });
  }

  void AddOtherBands() {
    for (const auto& [left, right] : {std::pair<int64_t, int64_t>(kNoWindow, 0),
                                      {kShortWindow, kShortWindow},
                                      {0, 1},
                                      {kNoWindow, 70}}) {
      if (!Takes("window_right") || (left != kNoWindow && !Takes("window_left"))) continue;
      Draft draft = Mixed(left == kNoWindow ? Text("window-right-{}", right)
                                            : Text("window-both-{}-{}", left, right));
      draft.scenario.causal = right == 70;  // Which it must not widen.
      draft.scenario.rules.window_left = left;
      draft.scenario.rules.window_right = right;
      Add(draft);
    }
    for (const int64_t chunk : {1, 24, 64}) {
      if (!Takes("attention_chunk")) continue;
      AddBoth(Text("chunk-{}", chunk), [=](Scenario& scenario) {
        scenario.rules.chunk = chunk;
        scenario.causal = chunk != 24 || scenario.tokens.size() == 1;
        if (scenario.tokens.size() == 1) scenario.lengths = {1, 63, 64, 65, 96, 97, 192, 200};
      });
    }
    if (!Takes("causal_align") || !planner_.Kernel().Takes("causal")) return;
    Draft draft = Begin("top-left", {70, 35, 1, 20}, {70, 291, 200, 7});
    draft.scenario.rules.top_left = true;
    Add(draft);
  }

  // With more queries than keys, positions are negative, and a tile of rows begins with empty ones.
  void AddBandsBeforeTheKeys() {
    if (!planner_.TakesSeveralQueries()) return;
    for (const auto& [name, field, rules] :
         {std::tuple("window", "window_left", Rules{.window_left = kShortWindow}),
          std::tuple("chunk", "attention_chunk", Rules{.chunk = 24})}) {
      if (!Takes(field)) continue;
      Draft draft = Begin(Text("{}-empty-rows", name), {43, 5, 2, 1}, {40, 2, 0, 90});
      draft.scenario.rules = rules;
      Add(draft, 3);
    }
  }

  void AddMasks() {
    for (const int64_t size : {2, 7, 16, 33, 64}) {
      if (!planner_.TakesSeveralQueries()) break;
      Draft draft = Begin(Text("tree-{}", size), {size, std::max<int64_t>(size - 3, 1), size},
                          {size + 120, size + 59, size});
      draft.scenario.causal = size % 16 == 0;
      draft.scenario.rules.mask = Mask::kTree;
      Add(draft);
    }
    const auto add = [&](const char* name, Mask mask,
                         const std::function<void(Scenario&)>& change) {
      AddBoth(Text("mask-{}", name), [&](Scenario& scenario) {
        scenario.rules.mask = mask;
        change(scenario);
      });
    };
    add("scattered", Mask::kScattered, [](Scenario&) {});
    // Whole tiles are hidden, the first among them, and so are some whole rows.
    add("blocks", Mask::kBlocks, [](Scenario& scenario) { scenario.causal = false; });
    add("padded", Mask::kPadded, [](Scenario& scenario) { scenario.lengths[1] = 1300; });
    add("margin", Mask::kBlocks, [](Scenario& scenario) {
      scenario.scores = Scores::kStrongFirst;
      scenario.score_range = 15000;
    });
    add("offset", Mask::kScattered, [](Scenario& scenario) { scenario.score_offset = -13000; });
    if (!planner_.Full()) return;
    add("nan", Mask::kPadded, [](Scenario& scenario) { scenario.rules.unseen = Unseen::kNan; });
  }

  void AddCaps() {
    const auto add = [&](const char* name, double cap, double range, double offset,
                         Sinks sinks = Sinks::kNone) {
      AddBoth(Text("softcap-{}", name), [&](Scenario& scenario) {
        scenario.rules.softcap = cap;
        scenario.score_range = range;
        scenario.score_offset = offset;
        scenario.sinks = sinks;
      });
    };
    add("small", kSmallCap, 14, 0);  // All of the curve has weight.
    add("near", kUsualCap, 10, 25);
    add("gentle", 50, 8, 8);
    add("beyond", kUsualCap, 400, 0);
    // e^y overflows fp32 from 89, and a hidden key that is capped weighs as much as these.
    add("far-above", kUsualCap, 50, 4000);
    add("far-below", kUsualCap, 50, -4000);
    if (planner_.Kernel().Takes("sinks")) add("sinks", kSmallCap, 14, 0, Sinks::kNearLse);
    Draft draft = Begin("softcap-long", {1}, {2600, 300});
    draft.scenario.rules.softcap = kSmallCap;
    draft.scenario.score_range = 14;
    Add(draft);
    Draft tiny = Decode("softcap-under-1");
    tiny.scenario.rules.softcap = 0.75;
    tiny.scenario.score_range = 4;
    Add(tiny, 3);
    // A cache's scale goes inside the tanh.
    for (const Types& types : planner_.AllTypes()) {
      Draft typed = Begin(Text("softcap-{}", TypesLabel(types)), {1, 3}, {50, 90});
      typed.scenario.types = types;
      typed.scenario.scores = Scores::kWhole;
      typed.scenario.score_range = 3;
      typed.scenario.rules.softcap = kSmallCap;
      Add(typed);
    }
  }

  void AddAlibi() {
    AddBoth("alibi-usual", [](Scenario& scenario) {
      scenario.rules.steepest_slope = 0.5;
      scenario.rules.usual_slopes = true;
    });
    AddBoth("alibi-gentle", [](Scenario& scenario) { scenario.rules.steepest_slope = 0.03; });
    // Positions that 16 bits do not hold, and slopes that reach across splits.
    for (const bool steep : {false, true}) {
      Draft draft =
          Begin(steep ? "alibi-long" : "alibi-long-gentle", {1, steep ? 2 : 1}, {2500, 700});
      draft.scenario.rules.steepest_slope = steep ? 0.25 : 0.004;
      Add(draft);
    }
    if (Takes("softcap")) {
      AddBoth("alibi-softcap", [](Scenario& scenario) {
        scenario.rules.steepest_slope = 0.5;
        scenario.rules.usual_slopes = true;
        scenario.rules.softcap = kSmallCap;
        scenario.score_range = 8;
      });
    }
    // Libraries disagree on these two, and no model has them.
    if (!planner_.Full()) return;
    Draft open = Mixed("alibi-not-causal");
    open.scenario.causal = false;
    open.scenario.rules.steepest_slope = 0.1;
    Add(open);
    if (!planner_.Kernel().Takes("sinks")) return;
    AddBoth("alibi-sinks", [](Scenario& scenario) {
      scenario.rules.steepest_slope = 0.03;
      scenario.sinks = Sinks::kNearLse;
    });
  }

  void AddBiases() {
    for (const auto& [name, kind] : {std::pair("shared", Bias::kShared),
                                     {"by-head", Bias::kByHead},
                                     {"masking", Bias::kMasking}}) {
      AddBoth(Text("score-bias-{}", name),
              [bias = kind](Scenario& scenario) { scenario.rules.bias = bias; });
    }
  }

  // Where a tile of rows ends within a token, or a head's slope is found by its place in a group.
  void AddGeometries() {
    if (planner_.Latent()) return;
    constexpr size_t kInQuick = 5;
    std::vector<Geometry> geometries = Geometries(planner_);
    if (!planner_.Full()) geometries.resize(std::min(geometries.size(), kInQuick));
    for (size_t i = 0; i < geometries.size(); ++i) {
      const auto add = [&](const char* name, const Rules& rules) {
        if (rules == Rules()) return;
        AddBoth(Text("{}-geometry-{}", name, i), [&](Scenario& scenario) {
          SetGeometry(geometries[i], scenario);
          scenario.rules = rules;
          scenario.rules.unseen = Unseen::kDecoys;
          scenario.score_range = 4;
        });
      };
      add("rules", {.window_left = Takes("window_left") ? 33 : kNoWindow,
                    .softcap = Takes("softcap") ? kSmallCap : 0,
                    .steepest_slope = Takes("alibi_slopes") ? 0.125 : 0});
      if (i % 2 == 1) continue;
      add("tables", {.mask = Takes("mask") ? Mask::kScattered : Mask::kNone,
                     .bias = Takes("bias") ? Bias::kByHead : Bias::kNone});
    }
  }

  using Change = std::function<void(Draft&)>;

  template <typename T>
  void AddRule(std::string_view field, T Rules::*member, const std::vector<T>& values,
               std::vector<std::vector<Change>>& dimensions) const {
    if (!Takes(field)) return;
    std::vector<Change>& levels = dimensions.emplace_back();
    for (const T& value : values) {
      levels.emplace_back([=](Draft& draft) { draft.scenario.rules.*member = value; });
    }
  }

  // Empty if the kernel takes no rule.
  std::vector<std::vector<Change>> Dimensions() const {
    std::vector<std::vector<Change>> all;
    AddRule<int64_t>("window_left", &Rules::window_left, {kNoWindow, kShortWindow, kLongWindow},
                     all);
    AddRule<int64_t>("window_right", &Rules::window_right, {kNoWindow, kShortWindow}, all);
    AddRule<int64_t>("attention_chunk", &Rules::chunk, {0, 64}, all);
    AddRule<bool>("causal_align", &Rules::top_left, {false, false, true}, all);
    AddRule<Mask>("mask", &Rules::mask, {Mask::kNone, Mask::kTree, Mask::kScattered}, all);
    AddRule<double>("softcap", &Rules::softcap, {0, kSmallCap, kUsualCap}, all);
    AddRule<double>("alibi_slopes", &Rules::steepest_slope, {0, 0.125}, all);
    AddRule<Bias>("bias", &Rules::bias, {Bias::kNone, Bias::kShared}, all);
    if (all.empty()) return all;

    const auto batch = [this](const Counts& tokens, int64_t low, int64_t high) -> Change {
      return [=, this](Draft& draft) {
        SetBatch(tokens, RandomLengths(draft.random, std::ssize(tokens), low, high),
                 draft.scenario);
      };
    };
    all.push_back({batch({1, 1, 1}, 20, 300), batch({1}, 1100, 2600), batch({5, 8, 2}, 8, 300),
                   batch({1, 75}, 75, 260)});
    std::vector<Change>& types = all.emplace_back();
    for (const Types& own : planner_.AllTypes()) {
      types.emplace_back([own](Draft& draft) { draft.scenario.types = own; });
    }
    const Change nothing = [](Draft&) {};
    all.push_back({nothing, [](Draft& draft) { draft.scenario.causal = false; }});
    all.push_back({nothing, [](Draft& draft) {
                     draft.scenario.scores = Scores::kRandom;
                     draft.scenario.values = Values::kDense;
                   }});
    if (planner_.Kernel().Takes("sinks")) {
      all.push_back({nothing, [](Draft& draft) { draft.scenario.sinks = Sinks::kNearLse; }});
    }
    return all;
  }

  void AddCrossed() {
    const std::vector<std::vector<Change>> dimensions = Dimensions();
    if (dimensions.empty()) return;
    std::vector<int> levels;
    for (const auto& dimension : dimensions) levels.push_back(static_cast<int>(dimension.size()));
    for (int round = 0; round < (planner_.Full() ? 8 : 2); ++round) {
      Random random(round, "rules");  // Not the user's seed: the ids stay the same.
      int index = 0;
      for (const std::vector<int>& row : PairwiseRows(levels, random)) {
        Draft draft = Decode(Text("rules-{}-{:02}", round, index++));
        for (size_t i = 0; i < dimensions.size(); ++i) dimensions[i][row[i]](draft);
        Scenario& scenario = draft.scenario;
        if (scenario.rules.softcap == kUsualCap) scenario.score_offset = 30;
        if (scenario.rules.softcap > 0 && scenario.scores == Scores::kUniform)
          scenario.score_range = 8;
        if (scenario.rules.steepest_slope > 0) {
          scenario.sinks = Sinks::kNone;
          scenario.causal = true;
        }
        if (round > 1) scenario.page_size = planner_.PageSize(draft.random.Pick({1, 48, 64}));
        Add(draft);
      }
    }
  }

  // The same shapes and lengths again, for a kernel that remembers a plan or a constant by them.
  void AddRepeats() {
    const auto add = [&](std::string_view field, CallMode mode, int count,
                         const std::function<void(Scenario&, int)>& change) {
      if (!Takes(field)) return;
      std::string name(field);
      std::ranges::replace(name, '_', '-');
      for (const bool mixed : {false, true}) {
        if (mixed && !planner_.TakesSeveralQueries()) continue;
        const Draft draft = Begin(Text("again-{}-{}", name, mixed ? "prefill" : "decode"),
                                  {mixed ? 21 : 1, 1, mixed ? 3 : 1}, {150, 45, 270});
        std::vector<Scenario> calls(count, draft.scenario);
        for (int i = 0; i < count; ++i) {
          calls[i].rules.unseen = Unseen::kKeys;
          calls[i].score_range = 8;
          change(calls[i], i);
        }
        planner_.Add(draft.id, std::move(calls), mode, Agreement::kNone).edition = 2;
      }
    };
    add("window_left", CallMode::kFresh, 4, [](Scenario& scenario, int i) {
      scenario.rules.window_left =
          std::array{kShortWindow, kLongWindow, kNoWindow, kShortWindow}[i];
    });
    add("softcap", CallMode::kFresh, 4, [](Scenario& scenario, int i) {
      scenario.rules.softcap = std::array{kSmallCap, kSmallCap, 7.0, 0.0}[i];
      if (i > 0) scenario.sm_scale *= 1.5;  // Kernels fold it into the cap.
    });
    add("mask", CallMode::kInPlace, 2, [](Scenario& scenario, int i) {
      scenario.rules.mask = Mask::kScattered;
      scenario.rules.draw = i;
    });
    add("alibi_slopes", CallMode::kInPlace, 2, [](Scenario& scenario, int i) {
      scenario.rules.steepest_slope = 0.125;
      scenario.rules.draw = i;
    });
    add("bias", CallMode::kInPlace, 2, [](Scenario& scenario, int i) {
      scenario.rules.bias = Bias::kShared;
      scenario.rules.draw = i;
    });
  }

  Planner& planner_;
};

}  // namespace

void AddRuleFamilies(Planner& planner) { RuleFamilies(planner).AddAll(); }

}  // namespace lastbit::suite
