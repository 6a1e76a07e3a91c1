#include <numeric>

#include "verify/ops/attention/symptoms/descriptions.h"
#include "verify/ops/attention/symptoms/guesses.h"
#include "verify/ops/least_squares.h"

namespace lastbit::symptoms {
namespace {

constexpr int64_t kMostSolvedKeys = 160;
constexpr double kSmallError = 0.1;  // Of a row's length.

enum class Mixture {
  kUnknown,  // It has too many keys to tell.
  kOwnKeys,
  kHiddenKeys,
  kNone,
};

double RelativeError(const Row& row) {
  double errors = 0;
  double squares = 0;
  for (size_t column = 0; column < row.out.size(); ++column) {
    errors += std::pow(row.out[column] - row.reference[column], 2);
    squares += std::pow(row.reference[column], 2);
  }
  return std::sqrt(errors / squares);
}

// The largest result that came out as 0, in a row that is otherwise right. 0 if there is none.
double LargestFlushed(const Row& row) {
  double largest = 0;
  for (size_t column = 0; column < row.out.size(); ++column) {
    if (row.out[column] == 0) largest = std::max(largest, std::fabs(row.reference[column]));
  }
  return row.error <= kRounding ? largest : 0;
}

// The misfit that is left by the best weights of any kind on these keys. Negative if they are so
// many that any row would fit.
double MisfitOfAnyWeights(const Row& row, bool with_hidden) {
  std::vector<Numbers> values;
  std::vector<bool> reached(row.out.size());
  for (int64_t key = 0; key < row.list->Size(); ++key) {
    if (!with_hidden && !row.Sees(key)) continue;
    if (std::ssize(values) == kMostSolvedKeys) return -1;
    Numbers& value = values.emplace_back();
    for (size_t column = 0; column < row.out.size(); ++column) {
      value.push_back(row.list->Value(key)[column] * std::sqrt(row.precision[column]));
      reached[column] = reached[column] || value.back() != 0;
    }
  }
  Numbers target;
  for (size_t column = 0; column < row.out.size(); ++column)
    target.push_back(row.out[column] * std::sqrt(row.precision[column]));
  const LinearFit fit = LeastSquares(values, target);
  double squares = 0;
  for (const double left : fit.residual) squares += left * left;
  // Where each key has a channel of its own any row fits, but hardly with weights that add up.
  const double total = std::reduce(fit.factors.begin(), fit.factors.end());
  const double right = std::reduce(row.weights.begin(), row.weights.end());
  const bool adds_up = std::fabs(total - right) < std::min(0.01, RelativeError(row) / 10);
  const bool is_telling = adds_up || 3 * fit.rank <= 2 * std::ranges::count(reached, true) ||
                          std::sqrt(squares) > kRounding || with_hidden;
  return is_telling && 4 * fit.rank <= 3 * std::ssize(row.out) ? std::sqrt(squares) : -1;
}

Mixture MixtureOf(const Row& row) {
  const double own = MisfitOfAnyWeights(row, false);
  if (own < 0) return Mixture::kUnknown;
  if (own <= std::max(kRounding * 0.6, row.error / 50)) return Mixture::kOwnKeys;
  if (row.seen == row.list->Size()) return Mixture::kNone;
  const double all = MisfitOfAnyWeights(row, true);
  if (all < 0) return Mixture::kUnknown;
  return all <= kRounding && all < own / 4 ? Mixture::kHiddenKeys : Mixture::kNone;
}

}  // namespace

std::vector<Symptom> DescribeWrongRows(const RowReader& reader, const std::vector<Row>& rows) {
  constexpr size_t kMostSolvedRows = 3;
  if (std::ranges::all_of(rows, [](const Row& row) { return row.seen == 0; }))
    return {{"empty/not zero", Insight::kDescription,
             "Rows that see no key hold numbers, where 0 is right"}};
  if (std::ranges::all_of(rows, [](const Row& row) { return LargestFlushed(row) > 0; })) {
    return {{"flushed/any", Insight::kDescription,
             Text("Tiny outputs (up to {:.2g}) come out as 0 while larger ones are right, as when "
                  "weights or a split's partial "
                  "output pass through fp16 and underflow",
                  LargestFlushed(rows.front()))}};
  }
  Numbers errors;
  std::map<Mixture, size_t> mixtures;
  size_t solved = 0;
  for (const Row& row : rows) {
    errors.push_back(std::min(RelativeError(row), 1e30));
    const Mixture mixture = solved < kMostSolvedRows ? MixtureOf(row) : Mixture::kUnknown;
    solved += mixture == Mixture::kUnknown ? 0 : 1;
    ++mixtures[mixture];
  }
  std::ranges::sort(errors);
  const double error = errors[errors.size() / 2];
  const std::string size = error < 10 ? Text("{:.2g}%", 100 * error) : "over 1000%";
  const std::string percent = error >= 0.995 && error < 10 ? Text("{:.0f}%", 100 * error) : size;
  const bool is_lse_right =
      !reader.Outputs().lse.empty() &&
      std::ranges::all_of(rows, [&](const Row& row) { return LseError(reader, row) == 0; });
  const auto most_are = [&](Mixture mixture) { return 2 * mixtures[mixture] > solved; };

  std::vector<Symptom> symptoms;
  const auto add = [&](const char* key, const std::string& text) {
    symptoms.push_back({key, Insight::kDescription, text});
  };
  if (most_are(Mixture::kHiddenKeys))
    add("keys/hidden", "Keys that a row must not see have weight");
  if (most_are(Mixture::kOwnKeys) && error < kSmallError) {
    add("weights/noisy", Text("The weights are off by a little, key by key (rows err by {}), as "
                              "when scores, exp or weights have too few bits",
                              percent));
  } else if (most_are(Mixture::kOwnKeys)) {
    add("weights/wrong",
        Text("Rows are a mix of the right values with the wrong weights (they err by {}), as when "
             "{}",
             percent,
             is_lse_right ? "weights meet the wrong values, since the LSE is right"
             : reader.Problem().form == CacheForm::kLatent
                 ? "the keys' rope part or the query is read from the wrong place, or the softmax "
                   "is wrong"
                 : "keys or queries are read from the wrong place, or the softmax is wrong"));
  } else if (most_are(Mixture::kNone) && error >= kSmallError) {
    add("values/foreign",
        Text("Rows hold numbers that no weights on their own values give, as when {} from the "
             "wrong place in memory, or the rows are overwritten",
             is_lse_right ? "values are read" : "keys and values are read"));
  }
  if (error < kSmallError && !most_are(Mixture::kOwnKeys) && !most_are(Mixture::kHiddenKeys)) {
    add("sums/noisy",
        Text("Rows err by {}, more than rounding explains and with no pattern over the keys, as "
             "when {} kept in 16 bits",
             percent,
             most_are(Mixture::kNone) || is_lse_right ? "a sum is" : "scores or sums are"));
  }
  const char* const of_lse = reader.Outputs().lse.empty() ? ""
                             : is_lse_right
                                 ? ", but their LSE is right"
                                 : ", and their LSE is wrong too, as when the scores are";
  symptoms.push_back(
      {"wrong/any", Insight::kBare, Text("Rows are wrong by {}{}", percent, of_lse)});
  return symptoms;
}

}  // namespace lastbit::symptoms
