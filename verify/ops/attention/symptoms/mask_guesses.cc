// Guesses in which hidden keys are hidden in the wrong way, or by the wrong mask.
#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

double UnmaskedScore(const Row& row, int64_t key) { return row.Score(key, row.scaled[key]); }

// The output if each hidden key of the request had the score that `hide` makes of its own.
Numbers WithHiddenKeys(const Row& row, const std::function<double(double)>& hide) {
  const auto score_of = [&](int64_t key) {
    if (row.Sees(key)) return row.scores[key];
    return row.list->IsHole(key) ? -INFINITY : hide(UnmaskedScore(row, key));
  };
  return row.Mix(row.Softmax({0, row.length}, score_of, row.sink));
}

void GuessFiniteMask(Guesses& guesses) {
  const auto sizes = [](const Row& /*row*/) {
    return std::vector<int64_t>{100, 1000, 10'000, 30'000, 50'000, 65'504, 100'000};
  };
  const double scale = guesses.Problem().score.scale;
  guesses.TryEach(
      "keys/finite mask", Insight::kCause, sizes,
      [&](const Row& row, int64_t size) {
        double best = INFINITY;
        for (const double mask : {-1.0 * size, -scale * size}) {
          best = std::min({best, row.Misfit(WithHiddenKeys(row, [&](double) { return mask; })),
                           row.Misfit(WithHiddenKeys(row, [&](double s) { return s + mask; }))});
        }
        // On usual scores it would hide the keys all the same.
        const bool is_extreme =
            std::fabs(row.top) >= 100 || std::ranges::max(row.scores) >= row.top + 100;
        return is_extreme ? best : INFINITY;
      },
      [](const Choice& choice) {
        return Text(
            "Hidden keys are masked by a finite number instead of -inf, so they take weight where "
            "scores are extreme (as in a row whose top score is {:.4g})",
            choice.row->top);
      });
}

void GuessHiddenScores(Guesses& guesses) {
  guesses.Try("keys/masked with 0",
              "Hidden keys get a score of 0 instead of -inf, and so have weight",
              [](const Row& row) { return WithHiddenKeys(row, [](double) { return 0; }); });
  if (const double cap = guesses.Problem().score.softcap; cap > 0) {
    guesses.Try(
        "keys/masked before cap",
        "The mask is applied before the soft cap, which turns -inf into -softcap, so hidden "
        "keys have weight",
        [&](const Row& row) { return WithHiddenKeys(row, [&](double) { return -cap; }); });
  }
}

void GuessCustomMask(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const auto under = [](const std::function<bool(const Row&, int64_t)>& hides) {
    return [hides](const Row& row) {
      const auto score_of = [&](int64_t key) {
        return hides(row, key) ? -INFINITY : UnmaskedScore(row, key);
      };
      return row.Mix(row.Softmax(row.band, score_of, row.sink));
    };
  };
  const auto masks = [&](const Row& row, int64_t token, int64_t key) {
    return key >= 0 && problem.visibility.Masks(std::clamp<int64_t>(token, 0, problem.tokens - 1),
                                                row.head, key);
  };
  const auto context = [](const Row& row) { return row.length - row.queries; };
  guesses.Try("keys/no mask", "The mask is not applied: keys that it hides have weight",
              under([](const Row& /*row*/, int64_t /*key*/) { return false; }));
  guesses.Try("keys/mask inverted", "The mask is inverted: only keys that it hides have weight",
              under([&](const Row& row, int64_t key) { return !masks(row, row.token, key); }));
  guesses.Try(
      "keys/mask by query",
      "The mask's row is chosen by a query's index within its request, not within the batch",
      under([&](const Row& row, int64_t key) { return masks(row, row.query, key); }));
  guesses.Try(
      "keys/mask of first", "Every query of a request gets the mask of its first query",
      under([&](const Row& row, int64_t key) { return masks(row, row.token - row.query, key); }));
  guesses.Try("keys/mask transposed", "The mask among a request's queries is transposed",
              under([&](const Row& row, int64_t key) {
                const int64_t other = key - context(row);
                return other < 0
                           ? masks(row, row.token, key)
                           : masks(row, row.token - row.query + other, context(row) + row.query);
              }));
  guesses.Try("keys/mask on new keys",
              "The mask is applied only to the queries' own keys, not to the context before them",
              under([&](const Row& row, int64_t key) {
                return key >= context(row) && masks(row, row.token, key);
              }));
  guesses.Try("keys/mask without context",
              "The mask's columns count from the first query, not from the first key",
              under([&](const Row& row, int64_t key) {
                return masks(row, row.token, key - context(row));
              }));
  for (const int64_t step : {-1, 1}) {
    guesses.Try(
        "keys/mask of neighbour", "A query gets the mask of the query next to it",
        under([&](const Row& row, int64_t key) { return masks(row, row.token + step, key); }));
    guesses.Try(
        "keys/mask shifted", "The mask is shifted by one key",
        under([&](const Row& row, int64_t key) { return masks(row, row.token, key + step); }));
  }
  guesses.Try("keys/mask alone", "With a mask, the causal limit or the window is not applied",
              [](const Row& row) {
                const auto score_of = [&](int64_t key) { return row.scores[key]; };
                return row.Mix(row.Softmax({0, row.length}, score_of, row.sink));
              });
}

}  // namespace

void GuessMasks(Guesses& guesses) {
  if (guesses.Problem().visibility.mask) GuessCustomMask(guesses);
  if (std::ranges::all_of(guesses.Rows(), [](const Row& row) { return row.seen == row.length; }))
    return;
  GuessFiniteMask(guesses);
  GuessHiddenScores(guesses);
  for (const int64_t step : {-1, 1}) {
    guesses.Try(
        Text("keys/position {}", step),
        Text("A query's position is one too {}, so its window and causal limit both move",
             step > 0 ? "large" : "small"),
        [&](const Row& row) {
          if (row.band.begin == 0) return Numbers();
          const KeyRange moved = {row.band.begin + step, std::min(row.band.end + step, row.length)};
          return row.Mix(row.Softmax(
              moved, [&](int64_t key) { return row.scores[key]; }, row.sink));
        });
  }
}

}  // namespace lastbit::symptoms
