// Guesses in which a row is right but for a factor: a wrong sink, denominator or scale of the
// values.
#include <numbers>

#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

// A factor is fitted to many channels at once, so it shows in an error that is hardly above
// rounding.
constexpr double kLeftByCommonFactor = 0.87;

using OfRow = std::function<double(const Row&)>;

// The row if its denominator had e^`logit` in place of the sink's term.
double MisfitWithSink(const Row& row, double logit) {
  if (row.sink - row.lse < 30) {
    return row.Misfit(row.reference,
                      std::exp(AddLogs(row.lse, row.sink) - AddLogs(row.lse, logit)));
  }
  return row.Misfit(row.Mix(row.Softmax(
      row.band, [&](int64_t key) { return row.scores[key]; }, logit)));
}

void TrySink(Guesses& guesses, const std::string& form, const std::string& text,
             const OfRow& logit) {
  if (const auto misfit =
          guesses.Test([&](const Row& row) { return MisfitWithSink(row, logit(row)); }))
    guesses.Add(*misfit, "factor/sink " + form, Insight::kCause, text);
}

void GuessSinks(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const auto times = [&](const char* form, const char* text, double factor) {
    TrySink(guesses, form, text, [=](const Row& row) { return row.sink * factor; });
  };
  TrySink(guesses, "dropped", "The sink is left out of the denominator",
          [](const Row& /*row*/) { return -INFINITY; });
  times("scaled", "The sink is multiplied by sm_scale, which it must not be", problem.score.scale);
  times("ln 2", "The sink is used as a base-2 logit: it lacks the factor log2(e)",
        std::numbers::ln2);
  times("log2 e", "The sink is multiplied by log2(e), but then used with exp", std::numbers::log2e);
  TrySink(guesses, "capped", "The sink goes through the soft cap, which it must not",
          [](const Row& row) { return row.Capped(row.sink); });
  TrySink(guesses, "unshifted",
          "The maximum is not subtracted from the sink before its exponential",
          [](const Row& row) { return row.sink + row.top; });
  const int group = problem.heads / problem.kv_heads;
  const auto of_head = [&](const char* form, const char* text,
                           const std::function<int(int)>& head) {
    TrySink(guesses, form, text, [&](const Row& row) { return problem.sinks[head(row.head)]; });
  };
  of_head("first", "Every head gets the sink of head 0", [](int /*head*/) { return 0; });
  of_head("kv head", "Sinks are indexed by the KV head, not the query head",
          [&](int head) { return head / group; });
  of_head("in group", "Sinks are indexed by a head's place within its group, not by the head",
          [&](int head) { return head % group; });
  of_head("of group", "The heads of a group all get the sink of its first head",
          [&](int head) { return head / group * group; });
  guesses.TryEach(
      "factor/sink repeated", Insight::kCause,
      [](const Row& /*row*/) {
        return std::vector<int64_t>{2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 32};
      },
      [](const Row& row, int64_t count) { return MisfitWithSink(row, row.sink + std::log(count)); },
      [](const Choice& choice) {
        return Text(
            "The sink is in the denominator several times ({} in a row of {} keys), as when every "
            "split adds it",
            choice.which, choice.row->length);
      });
  guesses.TryEach(
      "factor/sink of other", Insight::kKind,
      [&](const Row& row) { return AllBut(problem.heads, row.head); },
      [&](const Row& row, int64_t head) { return MisfitWithSink(row, problem.sinks[head]); },
      [](const Choice& choice) {
        return Text("Heads get the sink of another head (head {} has that of head {})",
                    choice.row->head, choice.which);
      });
}

void GuessValueScales(Guesses& guesses) {
  const auto with_scale = [&](const char* form, const char* text,
                              const std::function<double(const Row&, int64_t)>& scale) {
    guesses.Try(Text("factor/value scale {}", form), text, [&](const Row& row) {
      Numbers weights = row.weights;
      for (int64_t key = row.band.begin; key < row.band.end; ++key)
        weights[key] *= scale(row, key) / row.list->ValueScale(key, row.kv_head);
      return row.Mix(weights);
    });
  };
  with_scale("dropped", "The cache's scale is not applied to the values",
             [](const Row& /*row*/, int64_t /*key*/) { return 1; });
  with_scale("twice", "The values' scale is applied twice", [](const Row& row, int64_t key) {
    return std::pow(row.list->ValueScale(key, row.kv_head), 2);
  });
  with_scale(
      "inverted", "The values are divided by their scale, not multiplied",
      [](const Row& row, int64_t key) { return 1 / row.list->ValueScale(key, row.kv_head); });
  with_scale("of keys", "The values are multiplied by the keys' scale, not their own",
             [](const Row& row, int64_t key) { return row.list->KeyScale(key, row.kv_head); });
  with_scale("of first head", "Every head's values get the scale of KV head 0",
             [](const Row& row, int64_t key) { return row.list->ValueScale(key, 0); });
}

// Whether the kernel's LSE has moved with the denominator. Nothing if there is none to tell by.
std::optional<bool> LseFollows(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const std::vector<float>& stored = guesses.Reader().Outputs().lse;
  if (stored.empty() || !problem.score.slopes.empty()) return std::nullopt;
  if (!problem.sinks.empty() && problem.lse_sink == LseSink::kExcluded) return std::nullopt;
  const Row& row = guesses.Rows().front();
  const double unit = problem.lse_base == LseBase::kTwo ? std::numbers::ln2 : 1;
  const double moved = stored[row.index] * unit - AddLogs(row.lse, row.sink);
  return std::fabs(moved + std::log(row.Gain(row.reference))) < std::fabs(moved);
}

void GuessDenominator(Guesses& guesses) {
  const auto with_extra = [](const Row& row, double logit) {
    return MisfitWithSink(row, AddLogs(row.sink, logit));
  };
  const auto try_misfit = [&](const char* key, const char* text, const Guesses::Misfit& misfit_of) {
    if (const auto misfit = guesses.Test(misfit_of))
      guesses.Add(*misfit, key, Insight::kCause, text);
  };
  try_misfit("factor/not normalised", "The output is not divided by the sum of the weights",
             [](const Row& row) {
               return row.Misfit(row.reference, std::exp(AddLogs(row.lse, row.sink) - row.top));
             });
  try_misfit(
      "factor/starts at 1",
      "The denominator has an extra 1 beside the top key's 1, as when the running sum starts at 1",
      [&](const Row& row) { return with_extra(row, row.top); });
  try_misfit("factor/one zero score",
             "The denominator has the extra mass of one key with a score of 0 and no value",
             [&](const Row& row) { return with_extra(row, 0); });
  // Padding fills a row up to a whole tile.
  guesses.TryEach(
      "factor/padding", Insight::kCause,
      [](const Row& row) {
        std::vector<int64_t> counts = {row.length - row.seen};
        for (const int64_t tile : kUsualTiles)
          counts.push_back(tile - 1 - (row.length + tile - 1) % tile);
        return counts;
      },
      [&](const Row& row, int64_t count) { return with_extra(row, std::log(count)); },
      [](const Choice& choice) {
        return Text(
            "The denominator has the extra mass of keys with a score of 0 ({} of them in a row of "
            "{}), as when the padding of a tile is loaded as zeros and not masked",
            choice.which, choice.row->length);
      });
  try_misfit(
      "factor/hidden keys",
      "The denominator counts hidden keys, as when the mask is applied after the sum is taken",
      [&](const Row& row) {
        double hidden = -INFINITY;
        for (int64_t key = 0; key < row.length; ++key) {
          const double score = row.Score(key, row.scaled[key]);
          if (!row.Sees(key) && std::isfinite(score)) hidden = AddLogs(hidden, score);
        }
        return with_extra(row, hidden);
      });
}

// If a row's values are all alike, a lost value looks like a larger denominator.
bool HasUnlikeValues(const Row& row) {
  double total = 0;
  double of_values = 0;
  double of_row = 0;
  for (int64_t key = row.band.begin; key < row.band.end; ++key) {
    const std::span value(row.list->Value(key), row.out.size());
    total += row.weights[key];
    for (const double element : value) of_values += row.weights[key] * element * element;
  }
  for (const double element : row.reference) of_row += element * element;
  return row.seen == 1 || of_row < 0.9 * total * of_values;
}

void GuessAnyFactor(Guesses& guesses) {
  Numbers gains;
  for (const Row& row : guesses.Rows()) gains.push_back(row.Gain(row.reference));
  if (std::ranges::any_of(gains, [](double gain) { return !std::isfinite(gain); })) return;
  std::ranges::sort(gains);
  const double middle = (gains[gains.size() / 2] + gains[(gains.size() - 1) / 2]) / 2;
  const auto common = [&](const Row& row) { return row.Misfit(row.reference, middle); };
  if (const auto misfit = guesses.Test(common, kLeftByCommonFactor); misfit && middle > 0) {
    guesses.Add(*misfit, "factor/gain", Insight::kCause,
                Text("The output is {:#.4g} times the right one", middle), std::log(middle));
  }

  const auto own = [](const Row& row) {
    return row.Misfit(row.reference, row.Gain(row.reference));
  };
  const std::optional<double> misfit = guesses.Test(own, 0.7);
  const auto has_channels = [](const Row& row) { return row.lit_columns > 2; };
  if (!misfit || !std::ranges::any_of(guesses.Rows(), has_channels)) return;
  if (!LseFollows(guesses) && std::ranges::none_of(guesses.Rows(), HasUnlikeValues)) return;
  const std::string range =
      Text("rows are right but for a factor, from {:.3g} to {:.3g}", gains.front(), gains.back());
  const auto add = [&](const char* form, std::string_view what) {
    guesses.Add(*misfit, Text("factor/{}", form), Insight::kKind, Text("{}: {}", what, range));
  };
  const std::optional<bool> follows = LseFollows(guesses);
  if (follows.has_value() && !*follows) {
    return add("output", "The output is scaled wrongly, although the LSE is right");
  }
  const char* const subject = guesses.Problem().values.IsScaled() && !follows
                                  ? "The denominator or the values' scale"
                                  : "The denominator";
  if (gains.back() < 1)
    add("large denominator",
        follows || !guesses.Problem().values.IsScaled()
            ? "The denominator has extra mass"
            : "The denominator has extra mass, or the values' scale is too small");
  if (gains.front() > 1 && follows) add("small denominator", "The denominator is too small");
  if (gains.front() > 0.9 && gains.back() < 1.1 && gains.front() < 1 && gains.back() > 1)
    add("noisy denominator",
        "The denominator is off by a little either way, as when it is kept in 16 bits");
  add("denominator", Text("{} is wrong", subject));
}

}  // namespace

void GuessRowFactors(Guesses& guesses) {
  if (!guesses.Problem().sinks.empty()) GuessSinks(guesses);
  if (guesses.Problem().values.IsScaled()) GuessValueScales(guesses);
  GuessDenominator(guesses);
  GuessAnyFactor(guesses);
}

}  // namespace lastbit::symptoms
