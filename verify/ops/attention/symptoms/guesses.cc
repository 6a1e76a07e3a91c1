#include "verify/ops/attention/symptoms/guesses.h"

#include <numbers>

namespace lastbit::symptoms {
namespace {

constexpr int kRowsPerMistake = 6;  // One row in so many may be wrong for another reason.
// A mistake can enlarge a kernel's other errors, so this share of a gross error may stay.
constexpr double kLeftOfGrossError = 0.02;
constexpr int kGoldenSteps = 18;

}  // namespace

bool Guesses::CanTestFits() const {
  int64_t free_weights = 0;
  for (const Row& row : rows_) free_weights += std::max<int64_t>(row.weighty - 1, 0);
  return free_weights >= 8 ||
         std::ranges::any_of(rows_, [](const Row& row) { return row.seen > 16; });
}

std::optional<double> Guesses::Test(const Misfit& misfit_of, double share) const {
  size_t misses = 0;
  double squares = 0;
  double error_squares = 0;
  for (const Row& row : rows_) {
    const double misfit = misfit_of(row);
    const double limit = std::clamp(kLeftOfGrossError * row.error, kRounding, 3 * kRounding);
    if (misfit <= limit) {
      squares += misfit * misfit;
      error_squares += std::min(row.error * row.error, 1e6);
    } else if (++misses > rows_.size() / kRowsPerMistake) {
      return std::nullopt;
    }
  }
  // An error within rounding leaves nothing to explain, and whatever changes little would fit.
  const double least_error = 1.5 - share;
  if (error_squares < least_error * least_error * static_cast<double>(rows_.size() - misses))
    return std::nullopt;
  if (!(squares < share * share * error_squares)) return std::nullopt;
  // A guess that leaves a row unexplained ranks behind one that leaves none.
  return std::sqrt(squares / static_cast<double>(rows_.size() - misses)) +
         static_cast<double>(misses);
}

void Guesses::Add(double misfit, std::string key, Insight insight, std::string text, double size) {
  double evidence = 0;
  for (const Row& row : rows_) evidence += row.lit_columns;
  fits_.emplace_back(misfit, Symptom{std::move(key), insight, std::move(text), size, evidence});
}

bool Guesses::Try(std::string key, std::string text, const Prediction& predict) {
  const std::optional<double> misfit =
      Test([&](const Row& row) { return row.Misfit(predict(row)); });
  if (misfit) Add(*misfit, std::move(key), Insight::kCause, std::move(text));
  return misfit.has_value();
}

void Guesses::TryEach(std::string key, Insight insight,
                      const std::function<std::vector<int64_t>(const Row&)>& candidates,
                      const std::function<double(const Row&, int64_t)>& misfit_of,
                      const std::function<std::string(const Choice&)>& text_of) {
  Choice example;
  const auto best_of = [&](const Row& row) {
    double best = INFINITY;
    int64_t which = 0;
    for (const int64_t candidate : candidates(row)) {
      const double misfit = misfit_of(row, candidate);
      if (!(misfit < best)) continue;
      best = misfit;
      which = candidate;
    }
    if (example.row == nullptr && best <= 3 * kRounding) example = {&row, which};
    return best;
  };
  // The best of many comes nearer by chance.
  if (const std::optional<double> misfit = Test(best_of, 0.35))
    Add(*misfit, std::move(key), insight, text_of(example));
}

bool Guesses::Has(Insight insight) const {
  return std::ranges::any_of(fits_, [&](const auto& fit) { return fit.second.insight <= insight; });
}

std::vector<Symptom> Guesses::Take() {
  double best = INFINITY;
  for (const auto& [misfit, symptom] : fits_) best = std::min(best, misfit);
  std::vector<Symptom> symptoms;
  for (auto& [misfit, symptom] : fits_) {
    if (misfit <= 1.25 * best + 0.1) symptoms.push_back(std::move(symptom));
  }
  return symptoms;
}

double Minimize(const std::vector<double>& starts, const std::function<double(double)>& cost) {
  Numbers costs;
  for (const double start : starts) costs.push_back(cost(start));
  const size_t best = std::ranges::min_element(costs) - costs.begin();
  double low = starts[best > 0 ? best - 1 : best];
  double high = starts[best + 1 < starts.size() ? best + 1 : best];
  double middle = starts[best];
  double least = costs[best];
  for (int step = 0; step < kGoldenSteps; ++step) {
    const bool upward = high - middle > middle - low;
    const double next = middle + (2 - std::numbers::phi) * ((upward ? high : low) - middle);
    if (const double own = cost(next); own < least) {
      (upward ? low : high) = middle;
      middle = next;
      least = own;
    } else {
      (upward ? high : low) = next;
    }
  }
  return middle;
}

std::set<int64_t> UsualSplitSizes(const Row& row) {
  std::set<int64_t> sizes;
  for (const int64_t tile : kUsualTiles) sizes.insert({tile, 3 * tile, 4 * tile, 5 * tile});
  for (const int64_t count : {2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64}) {
    for (const int64_t tile : {1, 16, 32, 48, 64, 96, 128, 192, 256})
      sizes.insert(((row.length + count - 1) / count + tile - 1) / tile * tile);
  }
  std::erase_if(sizes, [&](int64_t size) { return size < 2 || size >= row.length; });
  return sizes;
}

std::vector<int64_t> AllBut(int64_t count, int64_t left_out) {
  std::vector<int64_t> numbers;
  for (int64_t i = 0; i < count; ++i) {
    if (i != left_out) numbers.push_back(i);
  }
  return numbers;
}

std::string KeysText(const Row& row, KeyRange keys) {
  const std::string range = keys.Size() == 1 ? Text("key {}", keys.begin)
                                             : Text("keys {} to {}", keys.begin, keys.end - 1);
  const bool has_position = row.queries > 1 || row.band.begin > 0;
  return Text("{} of {}{}", range, row.length,
              has_position ? Text(", for the query at position {}", row.position) : "");
}

}  // namespace lastbit::symptoms
