// A kernel chooses its own splits, so these aim at every plan that is in common use.
#include <algorithm>
#include "verify/ops/attention/suite/families.h"

namespace lastbit::suite {
namespace {

using Lengths = std::vector<int64_t>;

constexpr int64_t kLongestList = 8300;

// With S splits, rounding length / S down and then up to whole tiles loses the last keys, but only
// if the length is fewer than S past a multiple of S tiles. Powers of two show that for no odd S.
void AddOddMultiples(Planner& planner) {
  const auto add = [&](const std::string& id, const Lengths& lengths) {
    Draft draft = planner.Begin(id);
    Scenario& scenario = draft.scenario;
    if (scenario.top_k && lengths.front() > kLongestList) return;
    scenario.scores = Scores::kUniform;
    scenario.heads = planner.Heads(planner.Expanded() ? 1 : 16);
    scenario.shared_pages = true;
    scenario.lengths = lengths;
    planner.Add(draft, 3);
  };
  Lengths counts = {3, 5, 6, 7};
  if (planner.Full()) counts.insert(counts.end(), {9, 10, 11, 12, 13, 14, 17, 19, 31, 33});
  for (const int64_t count : counts) {
    add(Text("long-past-{}-tiles", count), {count * 1024 + 1, count * 512 + 2, count * 256 + 1});
  }
  // Each is one past a multiple of all four counts: of tiles of 32, and of 128.
  Lengths alone = {210 * 32 + 1, 15 * 512 + 1, 210 * 128 + 1};
  if (planner.Full()) alone.insert(alone.end(), {210 * 64 + 1, 210 * 256 + 1, 210 * 512 + 1});
  for (const int64_t length : alone) add(Text("long-{}", length), {length});
}

// A split with no visible key must not enter the merge with a maximum of 0, or of a finite mask.
// That does harm only where every real score lies far below it.
void AddMaskedSplits(Planner& planner) {
  const Abilities& kernel = planner.Kernel();
  const bool has_positions = planner.Paged() || planner.Expanded();
  for (const double offset : {-150.0, -13000.0}) {
    // With fp8 queries, the larger would leave the scores undecided.
    if (offset < -1000 && TypesPreferring(planner, kBf16).query.Bits() == 8) break;
    const auto begin = [&](std::string_view name, const Lengths& lengths) {
      Draft draft = planner.Begin(Text("masked-split{}-{}", offset, name));
      Scenario& scenario = draft.scenario;
      scenario.types = TypesPreferring(planner, kBf16);
      scenario.scores = Scores::kUniform;
      scenario.score_range = 3;
      // Queries must fit their type.
      scenario.score_offset = scenario.types.query == kBf16 ? offset : std::max(offset, -4000.0);
      scenario.heads = planner.Heads(planner.Expanded() ? 2 : offset < -1000 ? 4 : 16);
      scenario.causal = true;
      scenario.shared_pages = true;
      scenario.lengths = lengths;
      return draft;
    };
    if (planner.TakesSeveralQueries() && has_positions) {
      // Only the last query sees the last tile.
      Draft batch = begin("causal", {17, 33, 49, 65, 97, 129, 193, 257, 385, 513, 1025});
      batch.scenario.tokens = {offset < -1000 ? 4 : 2};
      planner.Add(batch, 3);
      for (const int64_t length : {65, 257, 2049}) {
        if (offset < -1000 && !planner.Full()) break;
        Draft alone = begin(Text("causal-{}", length), {length});
        alone.scenario.tokens = {2};
        planner.Add(alone, 3);
      }
    }
    planner.Add(begin("beside-long", {1, 2100, 65, 16}), 3);
    if (planner.Latent() && planner.TakesTopK()) {
      Draft lists = begin("topk", {5, 600, 64, 130});
      lists.scenario.top_k = true;
      lists.scenario.holes = Holes::kLeading;
      planner.Add(lists, 3);
    }
    if (kernel.Takes("window_left") && has_positions) {
      Draft window = begin("window", {1300, 145, 530});
      window.scenario.rules.window_left = 16;
      planner.Add(window, 3);
    }
    if (kernel.Takes("mask") && has_positions) {
      Draft mask = begin("mask", {1300, 700, 900, 300});
      mask.scenario.rules.mask = Mask::kPadded;
      planner.Add(mask, 3);
    }
  }
}

}  // namespace

void AddSplitFamilies(Planner& planner) {
  AddOddMultiples(planner);
  AddMaskedSplits(planner);
}

}  // namespace lastbit::suite
