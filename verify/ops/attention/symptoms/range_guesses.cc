// Guesses in which a row's keys begin or end in the wrong place.
#include <bit>

#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

enum class Edge {
  kBegin,
  kEnd,
  kEndOfValues,  // The denominator still has all the keys.
};

int64_t RoundedDown(int64_t count, int64_t unit) { return count / unit * unit; }
int64_t RoundedUp(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// The row's misfit for each place of one edge, the other staying where it is. It is an online
// softmax that moves away from that one.
Numbers MisfitsByEdge(const Row& row, Edge edge) {
  Numbers misfits(row.list->Size() + 1, INFINITY);
  Numbers sum(row.out.size());
  double top = std::max(row.sink, -1e300);
  double total = std::exp(row.sink - top);
  const double whole = AddLogs(row.lse, row.sink);
  const int64_t step = edge == Edge::kBegin ? -1 : 1;
  int64_t place = step > 0 ? row.band.begin : row.band.end;
  double misfit = misfits[place] = row.Misfit(sum);
  for (place += step; place >= 0 && place <= row.list->Size(); place += step) {
    const int64_t key = step > 0 ? place - 1 : place;
    if (row.list->IsSpoilt(key) &&
        row.problem->visibility.mask.At(row.token, row.head, key, 1) != 0)
      break;
    const double score = row.scores[key];
    if (score > top - 40) {
      const double kept = std::exp(std::min(top - score, 0.0));
      const double weight = std::exp(std::min(score - top, 0.0));
      const float* value = row.list->Value(key);
#pragma omp simd
      for (size_t column = 0; column < sum.size(); ++column)
        sum[column] = sum[column] * kept + weight * value[column];
      total = total * kept + weight;
      top = std::max(top, score);
      misfit = row.Misfit(sum, edge == Edge::kEndOfValues ? std::exp(top - whole) : 1 / total);
    }
    misfits[place] = misfit;
  }
  return misfits;
}

class EdgeGuesses {
 public:
  using Place = std::function<int64_t(const Row&)>;

  EdgeGuesses(Guesses& guesses, Edge edge) : guesses_(guesses), edge_(edge) {
    for (const Row& row : guesses.Rows()) misfits_.push_back(MisfitsByEdge(row, edge));
  }

  void Try(const std::string& form, const std::string& text, const Place& place_of) {
    const std::optional<double> misfit =
        guesses_.Test([&](const Row& row) { return MisfitAt(row, place_of(row)); });
    if (!misfit) return;
    const Row& row = *std::ranges::find_if(guesses_.Rows(), [&](const Row& each) {
      return MisfitAt(each, place_of(each)) < each.error;
    });
    guesses_.Add(*misfit, Key(form), Insight::kCause, text + Example(row, place_of(row)));
  }

  // Of the counts from 1 on for which `place_of` fits best, the roundest: keys with little weight
  // leave a choice. 0 if there is none.
  int64_t BestCount(const std::function<int64_t(const Row&, int64_t)>& place_of) const {
    int64_t most = 0;
    for (const Row& row : guesses_.Rows()) most = std::max(most, row.length);
    Numbers totals(most + 1);
    for (const Row& row : guesses_.Rows()) {
      for (int64_t count = 1; count <= most; ++count)
        totals[count] += std::min(std::pow(MisfitAt(row, place_of(row, count)), 2), 1e4);
    }
    totals[0] = INFINITY;
    const double least = std::ranges::min(totals);
    uint64_t best = 0;
    for (uint64_t count = 1; count < totals.size(); ++count) {
      if (totals[count] > 1.1 * least) continue;
      if (best == 0 || std::countr_zero(count) > std::countr_zero(best)) best = count;
    }
    return static_cast<int64_t>(best);
  }

  // With a place that depends on one of `sizes`, which may differ by row.
  void TryBySize(const std::string& form, const std::string& text,
                 const std::vector<int64_t>& sizes,
                 const std::function<int64_t(const Row&, int64_t)>& place_of) {
    guesses_.TryEach(
        Key(form), Insight::kCause, [&](const Row& /*row*/) { return sizes; },
        [&](const Row& row, int64_t size) { return MisfitAt(row, place_of(row, size)); },
        [&](const Choice& choice) {
          return text + Example(*choice.row, place_of(*choice.row, choice.which));
        });
  }

  // With a place of its own in each row, on one side of the right one. `at_tile` follows the text
  // where that place is the end of a tile.
  void TryAnywhere(const std::string& form, bool is_later, const std::string& text,
                   const std::string& at_tile = "") {
    if (!guesses_.CanTestFits()) return;
    guesses_.TryEach(
        Key(form), Insight::kKind,
        [&](const Row& row) {
          std::vector<int64_t> places;
          for (int64_t place = Right(row) + (is_later ? 1 : -1);
               place >= 0 && place <= row.list->Size(); place += is_later ? 1 : -1) {
            places.push_back(place);
          }
          return places;
        },
        [&](const Row& row, int64_t place) { return MisfitAt(row, place); },
        [&](const Choice& choice) {
          return text + (choice.which % 32 == 0 ? at_tile : "") +
                 Example(*choice.row, choice.which);
        });
  }

 private:
  std::string Key(const std::string& form) const {
    return Text("keys/{} {}", static_cast<int>(edge_), form);
  }
  int64_t Right(const Row& row) const {
    return edge_ != Edge::kBegin ? row.band.end : row.band.begin;
  }
  int64_t Clamped(const Row& row, int64_t place) const {
    return edge_ != Edge::kBegin ? std::max(place, row.band.begin)
                                 : std::clamp<int64_t>(place, 0, row.band.end);
  }
  double MisfitAt(const Row& row, int64_t place) const {
    place = Clamped(row, place);
    return place > row.list->Size() ? INFINITY : misfits_[&row - guesses_.Rows().data()][place];
  }
  std::string Example(const Row& row, int64_t place) const {
    const auto [first, end] = std::minmax({Clamped(row, place), Right(row)});
    return Text(" (such as {})", KeysText(row, {first, end}));
  }

  Guesses& guesses_;
  Edge edge_;
  std::vector<Numbers> misfits_;
};

// The end that a row would have if its request were this long.
int64_t EndIfLength(const Row& row, int64_t length) { return row.band.end + length - row.length; }

void GuessLostEnd(EdgeGuesses& end, int64_t page_size) {
  const auto cut_to = [](const Row& row, int64_t keys) { return std::min(row.band.end, keys); };
  end.Try("last", "The last key of a request has no weight",
          [&](const Row& row) { return cut_to(row, row.length - 1); });
  end.Try("own", "The last key that a query may see has no weight: its limit is one short",
          [](const Row& row) { return row.band.end - 1; });
  if (const int64_t limit = end.BestCount(cut_to); limit > 0) {
    end.Try(Text("from {}", limit), Text("Keys {} and above have no weight", limit),
            [&](const Row& row) { return cut_to(row, limit); });
  }
  const auto less = [](const Row& row, int64_t count) { return row.band.end - count; };
  if (const int64_t count = end.BestCount(less); count > 1) {
    end.Try(Text("less {}", count), Text("The last {} keys of a row have no weight", count),
            [&](const Row& row) { return less(row, count); });
  }
  if (page_size > 1) {
    end.Try("partial page", "The keys of a last page that is partly filled have no weight",
            [&](const Row& row) { return cut_to(row, RoundedDown(row.length, page_size)); });
    // A length that lacks the page also moves every causal limit.
    end.TryBySize("last page", "The keys of a request's last page have no weight", {0, 1},
                  [&](const Row& row, int64_t moves_limits) {
                    const int64_t kept = RoundedDown(row.length - 1, page_size);
                    return moves_limits != 0 ? EndIfLength(row, kept) : cut_to(row, kept);
                  });
  }
  const auto try_multiple = [&](int64_t unit, std::string_view as_when) {
    end.Try(
        Text("multiple {}", unit),
        Text("Keys past the last whole multiple of {} have no weight, as when {}", unit, as_when),
        [&](const Row& row) { return cut_to(row, RoundedDown(row.length, unit)); });
  };
  for (const int64_t tile : kUsualTiles) {
    try_multiple(tile, "a count of tiles or splits is rounded down");
    end.Try(Text("row multiple {}", tile),
            Text("Keys past a query's last whole tile of {} have no weight", tile),
            [&](const Row& row) { return RoundedDown(row.band.end, tile); });
    end.Try(Text("last tile {}", tile),
            Text("The keys of the last tile of {} have no weight", tile),
            [&](const Row& row) { return cut_to(row, RoundedDown(row.length - 1, tile)); });
  }
  for (const int64_t splits : {8, 7, 6, 5, 4, 3, 2})
    try_multiple(splits, "the length of a split is rounded down");
  end.TryBySize("remainder",
                "The last few keys have no weight: as many as are left over when the length of a "
                "split is rounded down",
                {2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 24, 32},
                [&](const Row& row, int64_t splits) {
                  return cut_to(row,
                                row.band.begin + RoundedDown(row.length - row.band.begin, splits));
                });
  end.Try("context", "The queries' own keys have no weight, only those of the earlier context",
          [&](const Row& row) { return cut_to(row, row.length - row.queries); });
  end.Try("top-left",
          "The causal mask is aligned to the top left: query i sees only keys 0 to i, whatever the "
          "context before it",
          [](const Row& row) { return row.query + 1; });
  end.Try("first query", "Every query of a request has the causal limit of its first query",
          [](const Row& row) { return row.band.end - row.query; });
  end.Try("causal", "A causal mask is applied although the call is not causal",
          [&](const Row& row) { return cut_to(row, row.position + 1); });
}

// A tile's rows are pairs of a query and a head, and its mask must take them apart again.
void GuessPackedRows(EdgeGuesses& end, int64_t group) {
  constexpr std::string_view kMixedUp =
      "A row has the causal limit of another query, as when the mask takes a packed row's query as";
  end.Try("heads first", Text("{} row % queries, not row / group", kMixedUp), [&](const Row& row) {
    return row.band.end - row.query + (row.query * group + row.head % group) % row.queries;
  });
  end.Try("queries first", Text("{} row / group, not row % queries", kMixedUp),
          [&](const Row& row) {
            return row.band.end - row.query + (row.head % group * row.queries + row.query) / group;
          });
}

void GuessFurtherEnd(EdgeGuesses& end, const AttentionProblem& problem, int64_t page_size) {
  end.Try("unmasked", "The causal mask or right edge is not applied: a query sees all later keys",
          [](const Row& row) { return row.length; });
  end.Try("later", "A query sees one key too many: its causal limit or right edge is one too late",
          [](const Row& row) { return std::min(row.band.end + 1, row.length); });
  end.Try("past", "A row sees one key too many, also past the end of its request",
          [](const Row& row) { return row.band.end + 1; });
  end.Try("bottom-right", "The causal mask is aligned to the bottom right, not the top left",
          [](const Row& row) { return row.length - row.queries + row.query + 1; });
  if (page_size > 1) {
    const auto whole = [=](const Row& row) { return RoundedUp(row.length, page_size); };
    end.Try("page tail", "The unused tail of the last page has weight: that page counts as full",
            [&](const Row& row) {
              return row.band.end == row.length ? whole(row) : EndIfLength(row, whole(row));
            });
  }
  for (const int64_t tile : kUsualTiles) {
    end.Try(Text("whole tile {}", tile),
            Text("A query sees later keys up to the end of their tile of {}", tile),
            [&](const Row& row) { return std::min(RoundedUp(row.band.end, tile), row.length); });
  }
  const auto try_length = [&](const char* whose, const std::function<int64_t(int64_t)>& other) {
    end.Try(whose, Text("A request is given the length of the {} request", whose),
            [&](const Row& row) {
              const int64_t request = other(row.request);
              const bool exists = request >= 0 && request < std::ssize(problem.requests);
              return exists ? EndIfLength(row, problem.requests[request].length) : row.band.end;
            });
  };
  try_length("first", [](int64_t /*request*/) { return 0; });
  try_length("previous", [](int64_t request) { return request - 1; });
  try_length("next", [](int64_t request) { return request + 1; });
}

void GuessLostValues(Guesses& guesses) {
  EdgeGuesses end(guesses, Edge::kEndOfValues);
  const auto cut_to = [](const Row& row, int64_t keys) { return std::min(row.band.end, keys); };
  constexpr std::string_view kMissing =
      "count in the denominator, but their values are missing from the output";
  if (const int64_t limit = end.BestCount(cut_to); limit > 0) {
    end.Try(Text("from {}", limit), Text("Keys {} and above {}", limit, kMissing),
            [&](const Row& row) { return cut_to(row, limit); });
  }
  end.TryAnywhere("lost", false, Text("The last keys or splits of a row {}", kMissing));
}

void GuessWindowBegin(EdgeGuesses& begin, int64_t window, int64_t page_size) {
  const auto moved = [&](int64_t keys) {
    return [=](const Row& row) { return row.position - window + keys; };
  };
  begin.Try("no window", "The window is not applied: keys behind it have weight",
            [](const Row& /*row*/) { return 0; });
  begin.Try("wider", "The window is one key too wide on the left", moved(-1));
  begin.Try("narrower", "The window is one key too narrow on the left", moved(1));
  begin.Try("last query", "Every query of a request has the window of its last query",
            [&](const Row& row) { return row.length - 1 - window; });
  begin.Try("first query", "Every query of a request has the window's left edge of its first query",
            [&](const Row& row) { return row.position - row.query - window; });
  begin.Try("no context",
            "The window counts from a query's index, not from its position after the context",
            [&](const Row& row) { return row.query - window; });
  for (const int64_t queries : {1 << 30, 128, 64, 32, 16, 8}) {
    begin.TryBySize("tiles of later query",
                    "Tiles behind the window are skipped by the window of a block's last query, so "
                    "its earlier queries lose their first keys",
                    {kUsualTiles.begin(), kUsualTiles.end()}, [&](const Row& row, int64_t tile) {
                      const int64_t last =
                          std::min(RoundedUp(row.query + 1, queries), row.queries) - 1;
                      return std::max(row.band.begin,
                                      RoundedDown(row.position + last - row.query - window, tile));
                    });
  }
  const auto try_unit = [&](const std::string& unit, int64_t size) {
    begin.Try(
        "down " + unit,
        Text("The window's left edge is rounded down to {}, so keys behind it have weight", unit),
        [&](const Row& row) { return RoundedDown(row.band.begin, size); });
    begin.Try(
        "up " + unit,
        Text("The window's left edge is rounded up to {}, so its first keys have no weight", unit),
        [&](const Row& row) { return RoundedUp(row.band.begin, size); });
  };
  if (page_size > 1) try_unit("a whole page", page_size);
  for (const int64_t tile : kUsualTiles) try_unit(Text("a multiple of {}", tile), tile);
}

void GuessLostBegin(EdgeGuesses& begin, int64_t page_size) {
  const auto from = [](const Row& row, int64_t key) { return std::max(row.band.begin, key); };
  begin.Try("first", "The first key has no weight", [&](const Row& row) { return from(row, 1); });
  begin.Try("context",
            "The keys before a request's first query, its cached context, have no weight",
            [&](const Row& row) { return from(row, row.length - row.queries); });
  if (const int64_t first = begin.BestCount(from); first > 1) {
    begin.Try(Text("below {}", first), Text("Keys below {} have no weight", first),
              [&](const Row& row) { return from(row, first); });
  }
  begin.Try("first page", "The keys of the first page have no weight",
            [&](const Row& row) { return from(row, page_size); });
  const auto last = [&](const Row& row, int64_t count) { return from(row, row.band.end - count); };
  if (const int64_t count = begin.BestCount(last); count > 0) {
    begin.Try(Text("last {}", count),
              Text("A row gives weight only to its last {}", Count(count, "key")),
              [&](const Row& row) { return last(row, count); });
  }
}

}  // namespace

void GuessKeyRanges(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const int64_t page_size =
      problem.sparse || problem.form == CacheForm::kExpanded ? 1 : problem.page_size;
  EdgeGuesses end(guesses, Edge::kEnd);
  GuessLostEnd(end, page_size);
  GuessFurtherEnd(end, problem, page_size);
  if (problem.visibility.causal) {
    GuessPackedRows(end, problem.heads / problem.kv_heads);
  } else if (const int64_t window = problem.visibility.window_left; window != kNoWindow) {
    end.Try("mirrored", "With no causal mask, window_left also limits the keys on the right",
            [&](const Row& row) { return std::min(row.band.end, row.position + window + 1); });
  }
  end.TryAnywhere("lost", false, "The last keys of a row have no weight",
                  ", as when its splits fall short of its end, or the merge leaves some out");
  end.TryAnywhere("further", true, "Keys past a row's last one have weight");

  if (!guesses.Has(Insight::kCause)) GuessLostValues(guesses);

  EdgeGuesses begin(guesses, Edge::kBegin);
  if (problem.visibility.window_left != kNoWindow)
    GuessWindowBegin(begin, problem.visibility.window_left, page_size);
  if (problem.visibility.chunk > 0) {
    begin.Try("no chunk", "attention_chunk is not applied: keys of earlier chunks have weight",
              [](const Row& /*row*/) { return 0; });
  }
  GuessLostBegin(begin, page_size);
  begin.TryAnywhere("lost", true, "The first keys that a row should see have no weight");
  begin.TryAnywhere("earlier", false, "Keys behind a row's window have weight");
}

}  // namespace lastbit::symptoms
