#include <cmath>

#include "verify/ops/attention/suite/families.h"

namespace lastbit::suite {
namespace {

struct Pattern {
  std::string_view name;
  Scores scores;
  double range;
  Values values;
  std::vector<int64_t> lengths;
  double magnitude = 1;
};

// These run in every type, since precision is what they test.
void AddPatterns(Planner& planner) {
  using enum Scores;
  using enum Values;
  const std::vector<Pattern> patterns = {
      {"witness", kRandom, 1, kWitness, {37, 500, 130}},
      // With a few keys, an error in one dimension of one score moves the output most.
      {"dense", kRandom, 1.5, kDense, {2, 3, 7, 33, 200}},
      {"peaked", kRandom, 6, kDense, {5, 90, 600}},
      {"flat", kUniform, 0, kWitness, {300, 7}},
      {"tied", kTied, 3, kDense, {400, 65}},
      // A tiny weight keeps its relative precision in its own channel, and magnifies a wrong scale.
      {"spread", kUniform, 55, kWitness, {60, 450}},
      {"spread-mildly", kUniform, 9, kWitness, {60, 450}},
      {"rising", kRising, 25, kWitness, {700, 150}},
      {"rising-gently", kRising, 10, kLevel, {400, 200}},
      {"rising-steeply", kRising, 400, kWitness, {600, 70}},
      {"falling", kFalling, 25, kWitness, {700, 150}},
      {"falling-steeply", kFalling, 400, kWitness, {600, 70}},
      {"weak-tail", kStrongFirst, 8, kLevel, {3000}},
      {"weak-head", kStrongLast, 8, kLevel, {3000}},
      {"weak-around", kStrongMiddle, 13, kWitness, {2000}},
      // A tile of these adds under half an ulp to a 16-bit sum, and all of them many ulps.
      {"faint-tail", kStrongFirst, 12.5, kLevel, {12000}},
      {"faint-head", kStrongLast, 12.5, kLevel, {12000}},
      {"cancelling", kUniform, 1, kCancelling, {512, 100}},
      // Varied weights on level values: rounding averages out, and what remains is bias.
      {"bias", kUniform, 1.4, kLevel, {700, 1100, 1500}},
      {"large-values", kUniform, 1, kLevel, {3, 900}, 0x1p24},
      {"small-values", kRandom, 1, kDense, {3, 100}, 0x1p-30},
  };
  for (const Pattern& pattern : patterns) {
    for (const Types& types : planner.AllTypes()) {
      Draft draft = planner.Begin(Text("{}-{}", pattern.name, TypesLabel(types)));
      Scenario& scenario = draft.scenario;
      scenario.types = types;
      scenario.scores = pattern.scores;
      scenario.score_range = pattern.range;
      scenario.values = pattern.values;
      scenario.lengths = pattern.lengths;
      scenario.magnitude = pattern.magnitude;
      scenario.shared_pages = pattern.values == kLevel;
      planner.Add(draft);
    }
  }
}

// With a quantised cache, rounding is large enough to hide small faults. Here each key has a
// channel to itself, and either the scores are exact on every matrix unit, or there are so many
// rows that the weights' roundings average out. Exact scores would not do for that: they tie.
void AddQuantizedFamilies(Planner& planner) {
  for (const Types& types : planner.AllTypes()) {
    if (types.cache == "bf16" || types.cache == "fp16" || types.cache == "fp32") continue;
    const auto begin = [&](std::string_view name, Scores scores, double range,
                           const std::vector<int64_t>& lengths, int rows) {
      Draft draft = planner.Begin(Text("{}-{}", name, TypesLabel(types)));
      Scenario& scenario = draft.scenario;
      scenario.types = types;
      scenario.scores = scores;
      scenario.score_range = range;
      scenario.page_size = planner.PageSize(16);
      scenario.heads = planner.Heads(16);
      do {
        scenario.lengths.insert(scenario.lengths.end(), lengths.begin(), lengths.end());
      } while (std::ssize(scenario.lengths) * scenario.heads < rows);
      return draft;
    };
    planner.Add(begin("many-rows", Scores::kRandom, 1.2, {16, 24, 31, 47}, 1024));
    planner.Add(begin("exact-weights", Scores::kStraddling, 0, {4, 8, 16}, 384));
    planner.Add(begin("exact-long", Scores::kWhole, 0.25, {planner.Expanded() ? 1543 : 8001}, 0));
    Draft causal = begin("exact-causal", Scores::kWhole, 0.25, {65, 130, 259}, 0);
    if (planner.TakesSeveralQueries()) causal.scenario.tokens = {4, 2, 3};
    causal.scenario.causal = true;
    planner.Add(causal);
  }
}

// Softmax ignores a constant added to every score; a kernel that cuts corners does not.
void AddOffsets(Planner& planner) {
  for (const double size : {1e1, 1e2, 1e3, 1e4, 1e5}) {
    for (const double sign : {1, -1}) {
      for (const bool masked : {false, true}) {
        Draft draft = planner.Begin(Text("offset{:+}{}", sign * size, masked ? "-causal" : ""));
        Scenario& scenario = draft.scenario;
        if (masked) scenario.types = TypesPreferring(planner, kBf16);
        scenario.scores = Scores::kUniform;
        scenario.score_range = 3;
        // A little more, since queries are rounded and the decade is to be passed.
        scenario.score_offset = sign * size * 1.3;
        scenario.values = masked ? Values::kWitness : Values::kLevel;
        scenario.lengths = {3, 21, 70, size > 1e3 ? 140 : 1200};
        scenario.heads = planner.Heads(4);
        scenario.unused = Unused::kDecoy;
        if (masked && planner.TakesSeveralQueries()) scenario.tokens = {3};
        scenario.causal = masked;
        planner.Add(draft);
      }
    }
  }
}

// A maximum that comes from another head, token or request cancels in the softmax, unless the rows'
// scores lie too far apart for exp.
void AddOffsetsByRow(Planner& planner) {
  const auto add = [&](std::string_view name, std::vector<int64_t> lengths,
                       std::vector<int64_t> tokens) {
    Draft draft = planner.Begin(Text("offset-by-row-{}", name));
    Scenario& scenario = draft.scenario;
    scenario.types = TypesPreferring(planner, kBf16);
    scenario.scores = Scores::kUniform;
    scenario.score_range = 3;
    scenario.score_offset = 130;
    scenario.offset_by_row = true;
    scenario.lengths = std::move(lengths);
    scenario.tokens = std::move(tokens);
    scenario.causal = true;
    planner.Add(draft, 3);
  };
  add("batch", {2100, 70, 900, 3, 500, 1300}, {1});
  add("alone", {3072}, {1});
  if (planner.TakesSeveralQueries()) add("queries", {600, 90, 300}, {3, 8, 2});
}

// A mask that subtracts a large number, and does not replace the score, holds only up to a margin.
void AddMargins(Planner& planner) {
  for (const double margin : {1e2, 1e3, 1e4, 1e5}) {
    for (const bool causal : {false, true}) {
      Draft draft = planner.Begin(Text("margin-{}-{}", margin, causal ? "causal" : "decoys"));
      Scenario& scenario = draft.scenario;
      scenario.types = TypesPreferring(planner, kBf16);
      scenario.scores = causal ? Scores::kStrongLast : Scores::kStrongDecoys;
      scenario.score_range = 1.5 * margin;
      scenario.lengths = {3, 5, 70};
      scenario.heads = planner.Heads(4);
      scenario.page_size = planner.PageSize(16);
      scenario.unused = Unused::kDecoy;
      scenario.causal = causal;
      if (causal) scenario.tokens = {2, 3};
      planner.Add(draft);
    }
  }
}

void AddSinks(Planner& planner) {
  for (const Sinks sinks : {Sinks::kNearLse, Sinks::kExtreme}) {
    for (const double offset : {0, 20, -20, 150, -150}) {
      Draft draft = planner.Begin(
          Text("sinks-{}{:+}", sinks == Sinks::kNearLse ? "near" : "extreme", offset));
      Scenario& scenario = draft.scenario;
      scenario.sinks = sinks;
      scenario.scores = Scores::kUniform;
      scenario.score_range = 2;
      scenario.score_offset = offset;
      scenario.lengths = {1, 23, 0, 300, offset == 0 ? 2500 : 700};
      planner.Add(draft);
    }
  }
  if (!planner.Separate() || !planner.Full()) return;
  Draft draft = planner.Begin("sinks-infinite");
  draft.scenario.sinks = Sinks::kInfinite;
  draft.scenario.lengths = {1, 23, 0, 700};
  planner.Add(draft);
}

void AddScales(Planner& planner) {
  // The usual defaults, which are also right to be given, and two extremes.
  const std::vector<std::pair<std::string_view, double>> scales = {
      {"1", 1}, {"1-24th", 1.0 / 24}, {"tiny", 0.0013}, {"large", 3.7}};
  for (const auto& [name, scale] : scales) {
    Draft draft = planner.Begin(Text("scale-{}", name));
    draft.scenario.sm_scale = scale;
    draft.scenario.score_range = 2;
    draft.scenario.lengths = {19, 260};
    planner.Add(draft);
  }
  if (!planner.Promised().ignores_unused_scales || !planner.Kernel().Takes("kv_scale")) return;
  Draft draft = planner.Begin("scale-unused");
  draft.scenario.types = TypesPreferring(planner, kBf16);
  draft.scenario.unused_scales = true;
  draft.scenario.lengths = {19, 260};
  planner.Add(draft);
}

}  // namespace

void AddNumberFamilies(Planner& planner) {
  AddPatterns(planner);
  AddQuantizedFamilies(planner);
  AddOffsets(planner);
  AddOffsetsByRow(planner);
  AddMargins(planner);
  AddSinks(planner);
  AddScales(planner);
}

}  // namespace lastbit::suite
