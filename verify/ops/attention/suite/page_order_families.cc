// The other families keep page 0 and the last page empty, and never move a key.
#include <algorithm>

#include "verify/ops/attention/suite/families.h"

namespace lastbit::suite {
namespace {

// A kernel that takes both a page table and top-k lists gets each trial in both forms.
std::vector<Draft> InEachDialect(const Planner& planner, const std::string& id) {
  std::vector<Draft> drafts = {planner.Begin(id)};
  if (planner.Latent() && planner.Paged() && planner.TakesTopK()) {
    drafts.emplace_back(planner.Begin(id + "-topk")).scenario.top_k = true;
  }
  return drafts;
}

// For a kernel that takes page 0 or slot 0 for padding, or whose bounds leave out the last.
void AddEndPages(Planner& planner) {
  for (const auto& [name, order] : {std::pair("first", PageOrder::kAscending),
                                    {"last", PageOrder::kDescending},
                                    {"middle", PageOrder::kShuffled}}) {
    for (const bool several : {false, true}) {
      if (several && !planner.TakesSeveralQueries()) continue;
      const std::string id = Text("page-zero-{}{}", name, several ? "-queries" : "");
      for (Draft& draft : InEachDialect(planner, id)) {
        Scenario& scenario = draft.scenario;
        if (several && scenario.top_k) continue;
        scenario.page_order = order;
        // The cache's first and last slots both hold keys.
        const int64_t page = scenario.page_size;
        scenario.lengths = {2 * page + 5, 3 * page + 70, (1 + 32 / page) * page};
        if (several) scenario.tokens = {3, 20, 2};
        planner.Add(draft, 3);
      }
    }
  }
  for (Draft& draft : InEachDialect(planner, "page-zero-alone")) {  // The table is all zeros.
    draft.scenario.page_order = PageOrder::kAscending;
    draft.scenario.lengths = {std::min<int64_t>(draft.scenario.page_size, 9)};
    planner.Add(draft, 3);
  }
}

// Another order of the sums changes few bits of a 16-bit output, so there are many rows.
void AddMovedPages(Planner& planner) {
  for (Draft& draft : InEachDialect(planner, "page-invariant")) {
    Scenario& scenario = draft.scenario;
    scenario.types = TypesPreferring(planner, kBf16);
    scenario.page_size = planner.PageSize(planner.Separate() ? 16 : 1);
    scenario.values = Values::kDense;
    scenario.shuffled_lists = true;
    scenario.lengths = RandomLengths(draft.random, 24, 20, 150);
    scenario.lengths.front() = 600;
    std::vector<Scenario> calls;
    for (const PageOrder order :
         {PageOrder::kShuffledInside, PageOrder::kAscending, PageOrder::kDescending}) {
      calls.emplace_back(scenario).page_order = order;
    }
    planner.Add(draft.id, calls, CallMode::kFresh, Agreement::kPageInvariant).edition = 3;
  }
}

void AddShuffledLists(Planner& planner) {
  if (!planner.Latent() || !planner.TakesTopK()) return;
  Draft draft = planner.Begin("topk-shuffled");
  draft.scenario.top_k = draft.scenario.shuffled_lists = true;
  draft.scenario.holes = Holes::kAtEnd;
  draft.scenario.lengths = {256, 3, 131};
  planner.Add(draft, 3);
}

}  // namespace

void AddPageOrderFamilies(Planner& planner) {
  if (planner.Expanded()) return;
  AddEndPages(planner);
  AddMovedPages(planner);
  AddShuffledLists(planner);
}

}  // namespace lastbit::suite
