// Guesses in which a row is computed from the wrong query, keys or values, or stored in the wrong
// place.
#include <set>

#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

constexpr int64_t kMostTriedHeads = 64;

std::vector<int64_t> OtherHeads(int64_t heads, int64_t own) {
  std::vector<int64_t> others = AllBut(heads, own);
  // Among many, a wrong index is mostly a near one, or one that has lost its high bits.
  std::erase_if(others, [&](int64_t head) {
    return heads > kMostTriedHeads && std::abs(head - own) > 8 && (head - own) % 8 != 0;
  });
  return others;
}

std::vector<int64_t> OtherTokens(const Row& row) {
  std::set<int64_t> tokens = {0,
                              row.query,
                              row.request,
                              row.token - row.query,
                              row.token - row.query + row.queries - 1,
                              row.token - 2 * row.query + row.queries - 1};
  for (const int64_t step : {1, 2, 4, 8, 16, 32, 64, 128, 256}) {
    if (step <= 2 || step <= row.query || step <= row.token - row.query)
      tokens.insert(row.token - step);
    if (step <= 2) tokens.insert(row.token + step);
  }
  std::erase_if(tokens, [&](int64_t token) {
    return token < 0 || token >= row.problem->tokens || token == row.token;
  });
  return {tokens.begin(), tokens.end()};
}

class SourceGuesses {
 public:
  explicit SourceGuesses(Guesses& guesses)
      : guesses_(guesses), reader_(guesses.Reader()), problem_(guesses.Problem()) {}

  void OfKvHeads() {
    const auto from = [&](const Row& row, int64_t key_head, int64_t value_head) {
      return row.Attended(row.q, ListOf(row, row.request, key_head),
                          ListOf(row, row.request, value_head));
    };
    guesses_.Try("head/modulo", "Query head h reads KV head h % kv_heads, where h / group is right",
                 [&](const Row& row) {
                   return from(row, row.head % problem_.kv_heads, row.head % problem_.kv_heads);
                 });
    guesses_.Try("head/first", "Every query head reads KV head 0",
                 [&](const Row& row) { return from(row, 0, 0); });
    for (const std::string_view part : {"keys and values", "keys", "values"}) {
      guesses_.TryEach(
          Text("head/other {}", part), Insight::kKind,
          [&](const Row& row) { return OtherHeads(problem_.kv_heads, row.kv_head); },
          [&](const Row& row, int64_t head) {
            return row.Misfit(from(row, part == "values" ? row.kv_head : head,
                                   part == "keys" ? row.kv_head : head));
          },
          [&](const Choice& choice) {
            return Text(
                "Query heads read the {} of the wrong KV head (head {} of {} reads KV head {}, not "
                "{})",
                part, choice.row->head, problem_.heads, choice.which, choice.row->kv_head);
          });
    }
  }

  void OfRows() {
    const int64_t heads = problem_.heads;
    const auto whole = [&](const Row& row, int64_t other) {
      if (!IsAffordable(other / heads)) return double{INFINITY};
      return row.Misfit(reader_.Reference(other, row.list->Columns()).reference);
    };
    const auto with_query = [&](const Row& row, int64_t other) {
      return row.Misfit(row.Attended(reader_.Query(other), *row.list, *row.list));
    };
    const auto other_heads = [&](const Row& row) { return OtherHeads(heads, row.head); };
    guesses_.TryEach(
        "row/head", Insight::kKind, other_heads,
        [&](const Row& row, int64_t head) { return whole(row, row.token * heads + head); },
        [&](const Choice& choice) {
          return Text(
              "Rows hold the result of another head (head {} of {} has that of head {}): a query "
              "is read, or a result stored, at the wrong head",
              choice.row->head, heads, choice.which);
        });
    guesses_.TryEach(
        "row/query of head", Insight::kKind, other_heads,
        [&](const Row& row, int64_t head) { return with_query(row, row.token * heads + head); },
        [](const Choice& choice) {
          return Text(
              "Rows are computed from the query of another head (head {} uses that of head {})",
              choice.row->head, choice.which);
        });
    for (const bool of_rope : {true, false}) {
      if (problem_.form != CacheForm::kLatent || problem_.latent_width == problem_.qk_width) break;
      guesses_.TryEach(
          Text("row/part of head {}", of_rope), Insight::kKind, other_heads,
          [&](const Row& row, int64_t head) {
            std::vector<float> query = of_rope ? reader_.Query(row.token * heads + head) : row.q;
            const std::vector<float> latent =
                of_rope ? row.q : reader_.Query(row.token * heads + head);
            std::copy_n(latent.begin(), problem_.latent_width, query.begin());
            return row.Misfit(row.Attended(query, *row.list, *row.list));
          },
          [&](const Choice& choice) {
            return Text(
                "The {} part of a query is that of another head (head {} uses that of head {})",
                of_rope ? "rope" : "latent", choice.row->head, choice.which);
          });
    }
    guesses_.TryEach(
        "row/token", Insight::kKind, OtherTokens,
        [&](const Row& row, int64_t token) { return whole(row, token * heads + row.head); },
        [](const Choice& choice) {
          return Text(
              "Rows are written to the wrong place: they hold the result of another token (token "
              "{} has that of token {})",
              choice.row->token, choice.which);
        });
    guesses_.TryEach(
        "row/query of token", Insight::kKind, OtherTokens,
        [&](const Row& row, int64_t token) { return with_query(row, token * heads + row.head); },
        [](const Choice& choice) {
          return Text(
              "Rows are computed from the query of another token (token {} uses that of token {})",
              choice.row->token, choice.which);
        });
    const auto try_transposed = [&](const char* key, const char* text,
                                    const Guesses::Misfit& misfit_of) {
      if (const auto misfit = guesses_.Test(misfit_of))
        guesses_.Add(*misfit, key, Insight::kCause, text);
    };
    try_transposed(
        "row/transposed", "The output is laid out as [heads, tokens], not [tokens, heads]",
        [&](const Row& row) {
          return whole(row, row.index % problem_.tokens * heads + row.index / problem_.tokens);
        });
    try_transposed(
        "row/query transposed", "The queries are read as [heads, tokens], not by their strides",
        [&](const Row& row) {
          return with_query(row, row.index % problem_.tokens * heads + row.index / problem_.tokens);
        });
  }

  // A kernel that pads its heads has rows with a query of zeros, which it must not store.
  void OfPaddingHeads() {
    guesses_.TryEach(
        "row/padding", Insight::kCause,
        [&](const Row& row) {
          std::vector<int64_t> earlier;
          for (int64_t token = row.token - 1;
               token >= 0 && (row.token - token) * problem_.heads < 128; --token) {
            if (earlier.size() < 16 && IsAffordable(token)) earlier.push_back(token);
          }
          return earlier;
        },
        [&](const Row& row, int64_t token) {
          const Row other =
              reader_.Reference(token * problem_.heads + row.head, row.list->Columns());
          return row.Misfit(other.Rescored([&](int64_t key) { return other.Score(key, 0); }));
        },
        [](const Choice& choice) {
          return Text(
              "Rows are overwritten by the padding heads of an earlier token (token {} holds what "
              "a query of zeros gives on the keys of token {})",
              choice.row->token, choice.which);
        });
  }

  void OfRequests() {
    const auto others = [&](const Row& row) {
      std::set<int64_t> requests = {0, row.request - 1, row.request + 1, row.token};
      for (const int64_t wrap : {8, 16, 32, 64, 128, 256}) requests.insert(row.request % wrap);
      std::erase_if(requests, [&](int64_t request) {
        return request < 0 || request >= std::ssize(problem_.requests) || request == row.request ||
               !IsAffordable(problem_.requests[request].first_token);
      });
      return std::vector(requests.begin(), requests.end());
    };
    guesses_.TryEach(
        "request/other", Insight::kKind, others,
        [&](const Row& row, int64_t request) {
          const KeyList& list = ListOf(row, request, row.kv_head);
          Row reading;
          reading.list = &list;
          const Numbers dots = list.Dots(row.q);
          const int64_t length = problem_.requests[request].length;
          const auto score_of = [&](int64_t key) {
            return row.Capped(dots[key] * problem_.score.scale);
          };
          const KeyRange all = {0, length + row.band.end - row.length};
          return std::min(row.Misfit(row.Attended(row.q, list, list)),
                          row.Misfit(reading.Mix(reading.Softmax(all, score_of, row.sink))));
        },
        [](const Choice& choice) {
          return Text(
              "Rows read the keys of another request (request {} reads those of request {})",
              choice.row->request, choice.which);
        });
  }

  // MLA's keys are loaded in two parts, and the rope part may lag behind by a tile.
  void OfRopeParts() {
    std::map<int64_t, Numbers> rope_scores;
    guesses_.TryEach(
        "position/rope", Insight::kKind,
        [](const Row& row) {
          const std::set<int64_t> sizes = UsualSplitSizes(row);
          std::vector<int64_t> lags = {1};
          std::ranges::copy_if(sizes, std::back_inserter(lags),
                               [](int64_t size) { return size % 16 == 0; });
          return lags;
        },
        [&](const Row& row, int64_t lag) {
          Numbers& rope = rope_scores[row.index];
          if (rope.empty()) {
            rope = row.list->Dots(std::span(row.q).first(problem_.latent_width));
            for (size_t key = 0; key < rope.size(); ++key)
              rope[key] = row.scaled[key] - rope[key] * problem_.score.scale;
          }
          double best = INFINITY;
          for (const int64_t first : {lag, 2 * lag}) {
            best = std::min(best, row.Misfit(row.Rescored([&](int64_t key) {
              return row.Score(key,
                               row.scaled[key] + (key < first ? 0 : rope[key - lag] - rope[key]));
            })));
          }
          return best;
        },
        [](const Choice& choice) {
          return Text(
              "Keys get the rope part of the key {} positions before, as when a buffer is not "
              "filled again",
              choice.which);
        });
  }

  void OfPositions() {
    const int64_t page = problem_.page_size;
    for (const int64_t step : {-1, 1}) {
      TryMoved(Text("step {}", step), step < 0 ? "the key before" : "the key after",
               [&](int64_t key) { return key + step; });
      if (page > 1) {
        TryMoved(Text("page {}", step), step < 0 ? "the page before" : "the page after",
                 [&](int64_t key) { return key + step * page; });
      }
    }
    TryMoved("slot mask", "the slot position & (page size - 1), not position % page size",
             [&](int64_t key) { return key / page * page + (key & (page - 1)); });
    TryMoved("first page", "the request's first page", [&](int64_t key) { return key % page; });
    for (int64_t size = 8; size <= 4096; size *= 2) {
      TryMoved(Text("bit {}", size), Text("{0} keys earlier, in every second block of {0}", size),
               [&](int64_t key) { return key & ~size; });
      TryMoved(Text("wrap {}", size), Text("that position modulo {}", size),
               [&](int64_t key) { return key % size; });
      if (size <= page) continue;
      TryMoved(Text("tile page {}", size), Text("the first page of its tile of {}", size),
               [&](int64_t key) { return key / size * size + key % page; });
    }
  }

 private:
  const KeyList& ListOf(const Row& like, int64_t request, int64_t kv_head) {
    return reader_.ListOf(request, static_cast<int>(kv_head), like.list->Columns());
  }

  bool IsAffordable(int64_t token) const {
    return problem_.requests[reader_.RequestOf(token)].length <= 4096;
  }

  void TryMoved(const std::string& form, const std::string& place,
                const std::function<int64_t(int64_t)>& source_of) {
    for (const std::string_view part : {"value", "key", "key and value"}) {
      guesses_.Try(Text("position/{} {}", part, form),
                   Text("At each position, the kernel reads the {} from {}", part, place),
                   [&](const Row& row) {
                     const auto source = [&](int64_t key) {
                       return std::clamp<int64_t>(source_of(key), 0, row.list->Size() - 1);
                     };
                     const Numbers weights =
                         part == "value"
                             ? row.weights
                             : row.Softmax(
                                   row.band,
                                   [&](int64_t key) {
                                     return row.Sees(key) ? row.Score(key, row.scaled[source(key)])
                                                          : -INFINITY;
                                   },
                                   row.sink);
                     Numbers moved(weights.size());
                     for (int64_t key = row.band.begin; key < row.band.end; ++key)
                       moved[part == "key" ? key : source(key)] += weights[key];
                     return moved == row.weights ? Numbers() : row.Mix(moved);
                   });
    }
  }

  Guesses& guesses_;
  RowReader& reader_;
  const AttentionProblem& problem_;
};

}  // namespace

void GuessSources(Guesses& guesses) {
  if (!std::ranges::all_of(guesses.Rows(), [](const Row& row) { return row.list->HoldsKeys(); }))
    return;
  SourceGuesses sources(guesses);
  if (guesses.Problem().kv_heads > 1) sources.OfKvHeads();
  sources.OfPaddingHeads();
  sources.OfRows();
  sources.OfRequests();
  sources.OfPositions();
  if (guesses.Problem().form == CacheForm::kLatent) sources.OfRopeParts();
}

}  // namespace lastbit::symptoms
