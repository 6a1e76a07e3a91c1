// Guesses in which the right keys get the wrong scores.
#include <numbers>

#include "numerics/format.h"
#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

// A scale is fitted to many keys at once, so it shows in an error that is hardly above rounding.
constexpr double kLeftByCommonScale = 0.87;
constexpr int64_t kMostFittedKeys = 4096;  // Further rows are only checked.

using ScoreRule = std::function<double(const Row&, int64_t key)>;
using ScoreFamily = std::function<double(const Row&, int64_t key, double size)>;

void TryScores(Guesses& guesses, const std::string& key, const std::string& text,
               const ScoreRule& rule) {
  guesses.Try(key, text, [&](const Row& row) {
    return row.Rescored([&](int64_t position) { return rule(row, position); });
  });
}

double MisfitOfSize(const Row& row, const ScoreFamily& family, double size) {
  return row.Misfit(row.Rescored([&](int64_t key) { return family(row, key, size); }));
}

// The factor of `family` that fits these rows best.
double FitFactor(std::span<const Row> rows, const ScoreFamily& family) {
  static const Numbers kLogs = {-9, -6, -4, -3, -2, -1.4, -0.7, -0.3, 0, 0.3, 0.7, 1.4, 2, 3, 4, 6};
  return std::exp(Minimize(kLogs, [&](double log) {
    double total = 0;
    int64_t keys = 0;
    for (const Row& row : rows) {
      if (keys > kMostFittedKeys) break;
      keys += row.band.Size() + kMostFittedKeys / 8;
      total += std::log1p(std::pow(MisfitOfSize(row, family, std::exp(log)), 2));
    }
    return total;
  }));
}

// Tries one factor for all rows, and if that fails, one for each. `name` is what it multiplies.
void TryFactor(Guesses& guesses, const std::string& key, const std::string& name,
               const ScoreFamily& family) {
  if (!guesses.CanTestFits()) return;
  const double factor = FitFactor(guesses.Rows(), family);
  const auto common = [&](const Row& row) { return MisfitOfSize(row, family, factor); };
  if (const auto misfit = guesses.Test(common, kLeftByCommonScale)) {
    const std::string text = Text("{} is {:#.4g} times the one given", name, factor);
    guesses.Add(*misfit, key + "/factor", Insight::kCause, text, std::log(factor));
    guesses.Add(*misfit, key + "/any", Insight::kKind,
                Text("{} is wrong by a factor that varies (such as {:.3g})", name, factor));
    return;
  }
  Numbers factors;
  const auto own = [&](const Row& row) {
    if (row.weighty < 4 || row.band.Size() > kMostFittedKeys) return double{INFINITY};
    return MisfitOfSize(row, family, factors.emplace_back(FitFactor({&row, 1}, family)));
  };
  if (const auto misfit = guesses.Test(own, 0.3)) {
    guesses.Add(*misfit, key + "/any", Insight::kKind,
                Text("{} is wrong by a factor that differs by row (from {:.3g} to {:.3g})", name,
                     std::ranges::min(factors), std::ranges::max(factors)));
  }
}

double ScaledBy(const Row& row, int64_t key, double factor) {
  return row.Score(key, row.scaled[key] * factor);
}

void GuessSoftmaxScale(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const double scale = problem.score.scale;
  const auto times = [&](const std::string& form, const std::string& text, double factor) {
    TryScores(guesses, "scale/" + form, text,
              [&](const Row& row, int64_t key) { return ScaledBy(row, key, factor); });
  };
  times("none", "sm_scale is not applied", 1 / scale);
  times("twice", "sm_scale is applied twice", scale);
  times("ln 2",
        "The softmax scale is 0.693 times the one given, as when exp2 is used without log2(e)",
        std::numbers::ln2);
  times("log2 e",
        "The softmax scale is 1.443 times the one given, as when log2(e) is applied with exp, or "
        "twice",
        std::numbers::log2e);
  const auto by_width = [&](const std::string& width, double size) {
    times(width, Text("sm_scale is ignored: the scale is 1/sqrt({})", width),
          1 / std::sqrt(size) / scale);
  };
  by_width("the width of a key", problem.qk_width);
  by_width("the width of a value", problem.value_width);
  for (const int width : {64, 128, 192}) by_width(Text("{}", width), width);
  const float rounded = RoundTo(scale, kBf16, Rounding::kNearestEven, Overflow::kSaturate);
  times("rounded", "sm_scale is rounded to bf16", rounded / scale);
  times("zero", "All keys have the same weight, as if the query or the scale were 0", 0);
}

void GuessOperandScales(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const auto with_scale = [&](const char* form, const char* text, const ScoreRule& scale) {
    TryScores(guesses, Text("scale/key scale {}", form), text, [&](const Row& row, int64_t key) {
      return ScaledBy(row, key, scale(row, key) / row.list->KeyScale(key, row.kv_head));
    });
  };
  if (problem.keys.IsScaled()) {
    with_scale("dropped", "The cache's scale is not applied to the keys",
               [](const Row& /*row*/, int64_t /*key*/) { return 1; });
    with_scale("twice", "The keys' scale is applied twice", [](const Row& row, int64_t key) {
      return std::pow(row.list->KeyScale(key, row.kv_head), 2);
    });
    with_scale("of values", "The keys are multiplied by the values' scale, not their own",
               [](const Row& row, int64_t key) { return row.list->ValueScale(key, row.kv_head); });
    with_scale("of first head", "Every head's keys get the scale of KV head 0",
               [](const Row& row, int64_t key) { return row.list->KeyScale(key, 0); });
    guesses.Try("scale/cache scales dropped",
                "The cache's scales are applied neither to keys nor to values", [](const Row& row) {
                  Numbers weights = row.Softmax(
                      row.band,
                      [&](int64_t key) {
                        return row.Sees(key)
                                   ? ScaledBy(row, key, 1 / row.list->KeyScale(key, row.kv_head))
                                   : -INFINITY;
                      },
                      row.sink);
                  for (int64_t key = row.band.begin; key < row.band.end; ++key)
                    weights[key] /= row.list->ValueScale(key, row.kv_head);
                  return row.Mix(weights);
                });
  }
  const RowPart& queries = problem.queries.parts.front();
  if (!problem.queries.IsScaled() || queries.HasScalesFor(ScaleReach::kGroup)) return;
  TryScores(guesses, "scale/query scale dropped", "q_scale is not applied",
            [&](const Row& row, int64_t key) {
              return ScaledBy(row, key, 1 / queries.ScaleOfRow(row.index));
            });
}

void GuessCap(Guesses& guesses) {
  const ScoreFunction& score = guesses.Problem().score;
  const ScoreFamily cap_times = [&](const Row& row, int64_t key, double factor) {
    const double cap = score.softcap * factor;
    return cap * std::tanh(row.scaled[key] / cap) + row.Alibi(key) + row.Bias(key);
  };
  const auto times = [&](const char* key, const char* text, double factor) {
    TryScores(guesses, key, text,
              [&](const Row& row, int64_t at) { return cap_times(row, at, factor); });
  };
  times("cap/none", "The soft cap is not applied", 1e12);
  times("cap/before scale", "The soft cap is applied to q.k before sm_scale, not after it",
        score.scale);
  times("cap/base 2", "The soft cap is applied to scores that are already multiplied by log2(e)",
        std::numbers::ln2);
  const auto other_curve = [&](const char* key, const char* text,
                               const std::function<double(double)>& curve) {
    TryScores(guesses, key, text, [&](const Row& row, int64_t at) {
      return curve(row.scaled[at]) + row.Alibi(at) + row.Bias(at);
    });
  };
  const double cap = score.softcap;
  other_curve("cap/clamp", "The soft cap is a hard clamp, not a tanh",
              [&](double x) { return std::clamp(x, -cap, cap); });
  other_curve("cap/not restored", "The result of tanh is not multiplied by the soft cap again",
              [&](double x) { return std::tanh(x / cap); });
  other_curve("cap/not divided", "A score is not divided by the soft cap before tanh",
              [&](double x) { return cap * std::tanh(x); });
  TryFactor(guesses, "cap", "The soft cap", cap_times);
  if (score.slopes.empty() && !score.bias) return;

  // Inside a tanh, it matters where ALiBi counts from.
  for (const bool twice : {false, true}) {
    guesses.TryEach(
        twice ? "cap/bias inside, scaled twice" : "cap/bias inside", Insight::kCause,
        [](const Row& row) {
          return std::vector<int64_t>{row.position, row.length - 1, row.length - row.queries,
                                      row.query, 0};
        },
        [&](const Row& row, int64_t zero) {
          return row.Misfit(row.Rescored([&](int64_t key) {
            const double sum =
                row.scaled[key] + row.slope * static_cast<double>(key - zero) + row.Bias(key);
            return row.Capped(twice ? sum * score.scale : sum);
          }));
        },
        [&](const Choice& /*choice*/) {
          return Text("{} is added before the soft cap, not after it{}",
                      score.slopes.empty() ? "The bias" : "ALiBi",
                      twice ? ", and sm_scale is then applied a second time" : "");
        });
  }
}

void GuessSlopes(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const std::vector<float>& slopes = problem.score.slopes;
  const ScoreFamily slope_times = [](const Row& row, int64_t key, double factor) {
    return row.scores[key] + (factor - 1) * row.Alibi(key);
  };
  const auto times = [&](const char* form, const char* text,
                         const std::function<double(const Row&)>& factor) {
    TryScores(guesses, Text("alibi/{}", form), text,
              [&](const Row& row, int64_t key) { return slope_times(row, key, factor(row)); });
  };
  const auto constant = [](double factor) { return [=](const Row& /*row*/) { return factor; }; };
  times("none", "ALiBi is not applied", constant(0));
  times("sign", "ALiBi has the wrong sign", constant(-1));
  times("scaled", "ALiBi is multiplied by sm_scale: it is added before the scale",
        constant(problem.score.scale));
  times("base 2", "ALiBi is added to base-2 scores without the factor log2(e)",
        constant(std::numbers::ln2));
  const int group = problem.heads / problem.kv_heads;
  times("first", "Every head gets the ALiBi slope of head 0",
        [&](const Row& row) { return slopes[0] / row.slope; });
  times("kv head", "ALiBi's slopes are indexed by the KV head, not the query head",
        [&](const Row& row) { return slopes[row.kv_head] / row.slope; });
  times("in group",
        "ALiBi's slopes are indexed by a head's place within its group, not by the head",
        [&](const Row& row) { return slopes[row.head % group] / row.slope; });
  times("of group", "The heads of a group all get the ALiBi slope of its first head",
        [&](const Row& row) { return slopes[row.kv_head * group] / row.slope; });
  guesses.TryEach(
      "alibi/of other", Insight::kKind,
      [&](const Row& row) { return AllBut(problem.heads, row.head); },
      [&](const Row& row, int64_t head) {
        return MisfitOfSize(row, slope_times, slopes[head] / row.slope);
      },
      [](const Choice& choice) {
        return Text("Heads get the ALiBi slope of another head (head {} has that of head {})",
                    choice.row->head, choice.which);
      });
  const auto at_distance = [](const Row& row, int64_t key, double distance) {
    return row.scores[key] - row.Alibi(key) + row.slope * distance;
  };
  TryScores(guesses, "alibi/absolute",
            "ALiBi uses the absolute distance, so later keys are lowered too",
            [&](const Row& row, int64_t key) {
              return at_distance(row, key, -std::fabs(key - row.position));
            });
  guesses.TryEach(
      "alibi/local", Insight::kCause,
      [](const Row& row) {
        const std::set<int64_t> sizes = row.length <= kMostFittedKeys
                                            ? UsualSplitSizes(row)
                                            : std::set(kUsualTiles.begin(), kUsualTiles.end());
        return std::vector(sizes.begin(), sizes.end());
      },
      [&](const Row& row, int64_t tile) {
        return row.Misfit(row.Rescored(
            [&](int64_t key) { return at_distance(row, key, key % tile - row.position); }));
      },
      [](const Choice& choice) {
        return Text(
            "ALiBi uses a key's position within its tile or split of {}, not within the request",
            choice.which);
      });
  for (const Format* format : {&kBf16, &kFp16}) {
    for (const bool of_product : {false, true}) {
      guesses.TryEach(
          "alibi/16 bits", Insight::kCause,
          [](const Row& row) {
            return std::vector<int64_t>{row.position, 0};
          },
          [&](const Row& row, int64_t zero) {
            const double unit = of_product ? row.slope : 1;
            return row.Misfit(row.Rescored([&](int64_t key) {
              const double exact = static_cast<double>(key - zero) * unit;
              const double rounded =
                  RoundTo(exact, *format, Rounding::kNearestEven, Overflow::kSaturate);
              return at_distance(row, key,
                                 rounded / unit + static_cast<double>(zero - row.alibi_zero));
            }));
          },
          [&](const Choice& /*choice*/) {
            return Text("ALiBi's positions or terms are rounded to {}", format->name);
          });
    }
  }
  TryFactor(guesses, "alibi", "The ALiBi slope", slope_times);
}

void GuessBias(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const ScoreFamily bias_times = [](const Row& row, int64_t key, double factor) {
    return row.scores[key] + (factor - 1) * row.Bias(key);
  };
  TryScores(guesses, "bias/none", "The bias is not added",
            [&](const Row& row, int64_t key) { return bias_times(row, key, 0); });
  TryScores(guesses, "bias/scaled",
            "The bias is multiplied by sm_scale: it is added before the scale",
            [&](const Row& row, int64_t key) { return bias_times(row, key, problem.score.scale); });
  TryScores(guesses, "bias/first head", "Every head gets the bias of head 0",
            [&](const Row& row, int64_t key) {
              return bias_times(row, key, 0) + problem.score.bias.At(row.token, 0, key, 0);
            });
  TryScores(guesses, "bias/by query",
            "The bias's row is chosen by a query's index within its request, not within the batch",
            [&](const Row& row, int64_t key) {
              return bias_times(row, key, 0) + problem.score.bias.At(row.query, row.head, key, 0);
            });
  TryFactor(guesses, "bias", "The bias", bias_times);
}

void GuessRoundedScores(Guesses& guesses) {
  const double scale = guesses.Problem().score.scale;
  for (const Format* format : {&kBf16, &kFp16}) {
    // Before the scale, after it, and in base 2.
    for (const double unit : {1 / scale, 1.0, std::numbers::log2e}) {
      TryScores(guesses, "rounding/scores", "The scores are rounded to 16 bits before the softmax",
                [&](const Row& row, int64_t key) {
                  const double x = row.scaled[key] * unit;
                  return row.Score(
                      key, RoundTo(x, *format, Rounding::kNearestEven, Overflow::kSaturate) / unit);
                });
    }
  }
}

// A last tile that is partly filled has loads of its own, with masks.
void GuessRopeOfLastTile(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  if (problem.latent_width == problem.qk_width) return;
  std::map<int64_t, Numbers> latent_dots;
  for (const int64_t tile : kUsualTiles) {
    guesses.Try(
        Text("width/rope of last tile {}", tile),
        Text("The rope part of q.k is left out for the keys past the last whole tile of {}", tile),
        [&](const Row& row) {
          Numbers& dots = latent_dots[row.index];
          if (dots.empty()) dots = row.list->Dots(std::span(row.q).first(problem.latent_width));
          return row.Rescored([&](int64_t key) {
            return key < row.length / tile * tile ? row.scores[key]
                                                  : row.Score(key, dots[key] * problem.score.scale);
          });
        });
  }
}

// q.k over only its leading elements.
void GuessShortDots(Guesses& guesses) {
  const AttentionProblem& problem = guesses.Problem();
  const auto try_width = [&](const std::string& form, const std::string& text, int width) {
    if (width <= 0 || width >= problem.qk_width) return;
    guesses.Try("width/" + form, text, [&](const Row& row) {
      const Numbers dots = row.list->Dots(std::span(row.q).first(width));
      return row.Rescored(
          [&](int64_t key) { return row.Score(key, dots[key] * problem.score.scale); });
    });
  };
  if (problem.form == CacheForm::kLatent)
    try_width("rope", "The rope part of q.k is left out of the scores", problem.latent_width);
  if (!guesses.Rows().front().list->HoldsKeys()) return;
  if (problem.form == CacheForm::kLatent) GuessRopeOfLastTile(guesses);
  for (const int unit : {32, 64, 128}) {
    try_width(Text("multiple {}", unit),
              Text("q.k leaves out the elements past the last whole multiple of {}", unit),
              problem.qk_width / unit * unit);
  }
  for (const int width : {32, 64, 128, 192, 256, 512})
    try_width(Text("{}", width), Text("q.k covers only the first {} elements of a key", width),
              width);
}

}  // namespace

void GuessScores(Guesses& guesses) {
  const ScoreFunction& score = guesses.Problem().score;
  if (score.softcap > 0) GuessCap(guesses);
  if (!score.slopes.empty()) GuessSlopes(guesses);
  if (score.bias) GuessBias(guesses);
  GuessShortDots(guesses);
  GuessOperandScales(guesses);
  GuessSoftmaxScale(guesses);
  GuessRoundedScores(guesses);
  TryFactor(guesses, "scale", "The softmax scale", ScaledBy);
}

}  // namespace lastbit::symptoms
