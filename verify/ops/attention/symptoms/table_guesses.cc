// Guesses in which a row's keys are looked up wrongly in the block table.
#include <set>

#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

constexpr int64_t kLongestLookedUp = 2048;  // Each guess reads the row's keys anew.

// The row's misfit if each key comes from the slot that `slot_of` gives.
double MisfitFromSlots(const RowReader& reader, const Row& row,
                       const std::function<int64_t(int64_t)>& slot_of) {
  const AttentionProblem& problem = reader.Problem();
  Request read{.length = row.length, .page_starts = {}, .split_starts = {}};
  bool moves = false;
  for (int64_t key = 0; key < row.length; ++key) {
    const int64_t slot = row.Sees(key) ? slot_of(key) : kNoKey;
    if (row.Sees(key) && (slot < 0 || slot >= problem.Slots())) return INFINITY;
    moves = moves || (row.Sees(key) && slot != problem.requests[row.request].Slot(key));
    read.page_starts.push_back(slot);
  }
  if (!moves) return INFINITY;
  const KeyList list = reader.NewList(read, row.kv_head, row.list->Columns());
  return row.Misfit(row.Attended(row.q, list, list));
}

// Pages that follow each other in a request are taken to do so in the cache.
void GuessContiguousPages(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const auto try_tile = [&](int64_t tile, const std::string& text) {
    const std::optional<double> misfit = guesses.Test([&](const Row& row) {
      return MisfitFromSlots(guesses.Reader(), row, [&](int64_t key) {
        return problem.requests[row.request].Slot(key / tile * tile) + key % tile;
      });
    });
    if (misfit) guesses.Add(*misfit, Text("table/tile {}", tile), Insight::kCause, text);
  };
  for (const int64_t tile : {8, 16, 32, 64, 128, 256}) {
    try_tile(tile, Text("The block table is read only once for {} keys, which are then taken to "
                        "lie side by side in the cache, even across a page's end",
                        tile));
  }
  try_tile(kLongestLookedUp,
           "Only a request's first page is looked up: its other pages are taken to follow that one "
           "in the cache");
}

void GuessTableRows(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const std::vector<int64_t>& table = guesses.Reader().BlockTable();
  const int64_t width = std::ssize(table) / std::ssize(problem.requests);
  const int64_t page_size = problem.page_size;
  const auto pages_of = [&](const Request& request) { return std::ssize(request.page_starts); };
  const auto from_entry = [&](const Row& row, int64_t first) {
    return MisfitFromSlots(guesses.Reader(), row, [&](int64_t key) {
      const int64_t entry = first + key / page_size;
      // Padding may hold any number.
      const int64_t page = entry < std::ssize(table) ? table[entry] : kNoKey;
      return page >= 0 && page < problem.Slots() / page_size ? page * page_size + key % page_size
                                                             : kNoKey;
    });
  };
  guesses.TryEach(
      "table/stride", Insight::kCause,
      [&](const Row& row) {
        std::set<int64_t> strides = {1, width - 1, width + 1,
                                     pages_of(problem.requests[row.request]),
                                     pages_of(std::ranges::max(problem.requests, {}, pages_of))};
        return std::vector(strides.begin(), strides.end());
      },
      [&](const Row& row, int64_t stride) { return from_entry(row, row.request * stride); },
      [&](const Choice& choice) {
        return Text(
            "The block table is read with the wrong stride between requests ({} for request {}, "
            "where a row has {} entries)",
            choice.which, choice.row->request, width);
      });
  const std::optional<double> packed = guesses.Test([&](const Row& row) {
    int64_t first = 0;
    for (int64_t i = 0; i < row.request; ++i) first += pages_of(problem.requests[i]);
    return from_entry(row, first);
  });
  if (packed) {
    guesses.Add(*packed, "table/packed", Insight::kCause,
                "The block table is read as if each request's pages came right after the last "
                "one's, with no padding");
  }
}

}  // namespace

void GuessTables(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const auto is_long = [](const Row& row) { return row.length > kLongestLookedUp; };
  if (problem.sparse || problem.form == CacheForm::kExpanded ||
      std::ranges::any_of(guesses.Rows(), is_long)) {
    return;
  }
  GuessContiguousPages(guesses);
  if (!guesses.Reader().BlockTable().empty()) GuessTableRows(guesses);
}

}  // namespace lastbit::symptoms
