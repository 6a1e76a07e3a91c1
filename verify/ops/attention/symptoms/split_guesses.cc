// Guesses in which tiles or splits are put together wrongly.
#include <numbers>
#include <set>

#include "numerics/format.h"
#include "verify/ops/attention/symptoms/guesses.h"
#include "verify/ops/attention/symptoms/key_runs.h"

namespace lastbit::symptoms {
namespace {

constexpr int64_t kMostSplits = 128;
constexpr int64_t kLongestReplayed = 2048;  // Keys, for the guesses that weigh each anew.
constexpr int64_t kLongestFitted = 40'000;

// What a merge has of one split. Logarithms are relative to the row's whole denominator.
struct SplitState {
  KeyRange keys;
  double weight;
  double top;
  double lse;  // Not relative.
};

// A split's weight in the merge, to be divided by the sum of them all.
using MergeWeight = std::function<double(const SplitState&)>;

enum class Lost { kOutput, kSum, kBoth };

class SplitGuesses {
 public:
  explicit SplitGuesses(Guesses& guesses) : guesses_(guesses) {
    for (const Row& row : guesses.Rows()) sums_.emplace_back(row);
    runs_.resize(sums_.size());
  }

  void OfMerges() {
    const auto power = [](double exponent) {
      return [=](const SplitState& split) { return std::pow(split.weight, exponent); };
    };
    TryMerge("mean", "Splits are merged by a plain mean, not weighted by their LSEs", power(0));
    TryMerge("exp2", "The merge takes exp2 of LSEs that are in base e", power(std::numbers::ln2));
    TryMerge("exp", "The merge takes exp of LSEs that are in base 2", power(std::numbers::log2e));
    TryMerge("maximum", "The merge weighs a split by its maximum alone, without its sum of weights",
             [](const SplitState& split) { return std::exp(split.top); });
    TryMerge("sum",
             "The merge weighs a split by its sum alone, without rescaling to a common maximum",
             [](const SplitState& split) { return split.weight / std::exp(split.top); });
    for (const Format* format : {&kBf16, &kFp16}) {
      for (const double unit : {1.0, std::numbers::log2e}) {
        TryMerge("rounded", "The splits' LSEs are kept in 16 bits before the merge",
                 [&](const SplitState& split) {
                   const double stored = RoundTo(split.lse * unit, *format, Rounding::kNearestEven,
                                                 Overflow::kSaturate);
                   return split.weight * std::exp(stored / unit - split.lse);
                 });
      }
    }
  }

  void OfEdges() {
    for (const int times : {0, 2}) {
      for (const bool is_first : {false, true}) {
        const std::string text =
            Text("The {} key of each tile or split {}", is_first ? "first" : "last",
                 times == 0 ? "has no weight" : "counts twice");
        TryBySize(Text("splits/edge {} {}", is_first, times), text,
                  [&](const Row& row, int64_t size) {
                    double best = INFINITY;
                    for (const bool at_ends_too : {false, true}) {
                      Numbers sum = row.reference;
                      double total = 1;
                      for (int64_t edge = 0; edge < row.length + size; edge += size) {
                        if (!at_ends_too && (edge == 0 || edge >= row.length)) continue;
                        const int64_t key = is_first ? edge : std::min(edge, row.length) - 1;
                        SumsOf(row).AddOutput({key, key + 1}, times - 1, sum);
                        total += (times - 1) * SumsOf(row).Weight({key, key + 1});
                      }
                      best = std::min(best, row.Misfit(sum, 1 / total));
                    }
                    return best;
                  });
      }
    }
  }

  void OfRescales() {
    constexpr std::array kTexts = {
        "The output's accumulator is not rescaled when the running maximum rises, so earlier keys "
        "weigh too much",
        "The sum of the weights is not rescaled when the running maximum rises",
        "Neither the output nor the sum is rescaled when the running maximum rises, so earlier "
        "keys weigh too much"};
    for (const Lost lost : {Lost::kOutput, Lost::kSum, Lost::kBoth}) {
      guesses_.TryEach(
          Text("rescale/{}", static_cast<int>(lost)), Insight::kCause,
          [&](const Row& row) {
            std::set<int64_t> tiles = {1, 8, RunsOf(row).edges[1]};
            for (const int64_t tile : kUsualTiles) tiles.insert(tile);
            std::erase_if(tiles, [&](int64_t tile) { return tile >= row.length || tile < 1; });
            return std::vector(tiles.begin(), tiles.end());
          },
          [&](const Row& row, int64_t tile) {
            std::set<int64_t> sizes = {row.length};
            for (const int64_t splits : {2, 3, 4, 8}) {
              const int64_t even = (row.length + splits - 1) / splits;
              sizes.insert({even, (even + tile - 1) / tile * tile, splits * tile});
            }
            double best = INFINITY;
            for (const int64_t size : sizes) {
              const bool is_tried = size == row.length || (size > tile && size < row.length &&
                                                           row.length <= kLongestReplayed);
              if (is_tried)
                best = std::min(best, row.Misfit(WithoutRescale(row, tile, size, lost)));
            }
            return best;
          },
          [&](const Choice& choice) {
            const std::string tiles =
                choice.which > 1 ? Text(" (in tiles of {} keys)", choice.which) : "";
            return kTexts.at(static_cast<size_t>(lost)) + tiles;
          });
    }
  }

  // Whatever the cause, which runs of keys have the wrong weight.
  void OfRuns() {
    const auto fit = guesses_.Test([&](const Row& row) { return RunsOf(row).misfit; }, 0.3);
    const auto is_example = [&](const Row& row) {
      return RunsOf(row).misfit <= kRounding && RunsOf(row).factors.size() > 1;
    };
    if (!fit || !std::ranges::any_of(guesses_.Rows(), is_example)) return;
    const Row& row = *std::ranges::find_if(guesses_.Rows(), is_example);
    const KeyRuns& runs = RunsOf(row);
    // Every run has a fitted factor, so this must not push a true cause aside.
    const auto add = [&](const char* key, const std::string& text) {
      guesses_.Add(std::max(*fit, 0.6), key, Insight::kKind, text);
    };
    double usual = 0;  // The factor of the longest run that has any weight.
    int64_t longest = 0;
    for (size_t i = 0; i < runs.factors.size(); ++i) {
      if (runs.factors[i] < 0.02 || runs.Run(i).Size() <= longest) continue;
      longest = runs.Run(i).Size();
      usual = runs.factors[i];
    }
    const std::string dropped = RunsWith(row, usual, 0);
    const std::string doubled = RunsWith(row, usual, 2);
    if (!dropped.empty()) {
      double total = 1 - SumsOf(row).Weight(row.band);
      for (size_t i = 0; i < runs.factors.size(); ++i)
        total += runs.factors[i] * SumsOf(row).Weight(runs.Run(i));
      return std::fabs(total - 1) <= std::fabs(usual - 1) + 0.01
                 ? add("keys/runs dropped", Text("Some keys have no weight (such as {})", dropped))
                 : add("keys/values dropped",
                       Text("Some keys count in the denominator, but their values are missing from "
                            "the output (such as {})",
                            dropped));
    }
    if (!doubled.empty())
      return add("keys/runs doubled", Text("Some keys count twice (such as {})", doubled));
    const auto is_whole = [&](double factor) {
      return std::fabs(factor / usual - std::round(factor / usual)) < 0.1;
    };
    if (std::ranges::all_of(runs.factors, is_whole) && std::ranges::min(runs.factors) < 0.02) {
      return add(
          "position/runs",
          "Some keys are read twice and others never, as when a page or a slot is indexed wrongly");
    }
    // No merge or rescale makes a weight negative, so such a fit has only followed the noise.
    if (std::ranges::min(runs.factors) < -usual) return;
    std::vector<std::string> parts;
    for (size_t i = 0; i < std::min<size_t>(runs.factors.size(), 4); ++i)
      parts.push_back(Text("{:.3g} from key {}", runs.factors[i], runs.edges[i]));
    const std::string factors =
        Text("{}{} of {}", Join(parts, ", "), runs.factors.size() > 4 ? ", ..." : "", row.length);
    if (std::fabs(std::ranges::min(runs.factors) - 1) < 0.01) {
      add("rescale/runs", Text("Some runs of keys weigh too much in the output while the rest are "
                               "right, as when a rescale is lost (by {})",
                               factors));
    }
    add("splits/runs", Text("Weights are right within runs of keys, but each run is off by a "
                            "factor ({}), as when splits are merged or tiles rescaled wrongly",
                            factors));
  }

 private:
  size_t IndexOf(const Row& row) const { return &row - guesses_.Rows().data(); }
  const RunSums& SumsOf(const Row& row) const { return sums_[IndexOf(row)]; }

  const KeyRuns& RunsOf(const Row& row) {
    std::optional<KeyRuns>& runs = runs_[IndexOf(row)];
    if (runs) return *runs;
    const bool is_affordable = row.band.Size() <= kLongestFitted || IndexOf(row) < 2;
    if (row.seen > 1 && is_affordable) return runs.emplace(FitRuns(row, SumsOf(row)));
    return runs.emplace(KeyRuns{{row.band.begin, row.band.end}, {1}, row.error});
  }

  // "keys 64 to 127, key 200 of 300", if those runs have `times` the usual factor and all others 1.
  std::string RunsWith(const Row& row, double usual, double times) {
    const KeyRuns& runs = RunsOf(row);
    std::vector<std::string> found;
    for (size_t i = 0; i < runs.factors.size(); ++i) {
      const double factor = runs.factors[i] / usual;
      const KeyRange run = runs.Run(i);
      if (std::fabs(factor - times) < 0.12) {
        found.push_back(run.Size() == 1 ? Text("{}", run.begin)
                                        : Text("{} to {}", run.begin, run.end - 1));
      } else if (!(std::fabs(factor - 1) < 0.12)) {
        return "";
      }
    }
    const bool is_one = found.size() == 1 && found.front().find(' ') == std::string::npos;
    return found.empty() ? ""
                         : Text("key{} {} of {}", is_one ? "" : "s", Join(found, ", "), row.length);
  }

  // The lengths that a split of this row may have.
  std::vector<int64_t> SplitSizes(const Row& row) {
    std::set<int64_t> sizes = UsualSplitSizes(row);
    if (row.band.Size() <= kLongestFitted)
      sizes.insert({RunsOf(row).edges[1], RunsOf(row).edges[1] + 1});
    std::erase_if(sizes, [&](int64_t size) {
      return size < 2 || size >= row.length || size * kMostSplits < row.length;
    });
    return {sizes.begin(), sizes.end()};
  }

  void TryBySize(const std::string& key, const std::string& text,
                 const std::function<double(const Row&, int64_t)>& misfit_of) {
    guesses_.TryEach(
        key, Insight::kCause, [&](const Row& row) { return SplitSizes(row); }, misfit_of,
        [&](const Choice& choice) {
          return Text("{} (with {} keys to each, in a row of {})", text, choice.which,
                      choice.row->length);
        });
  }

  void TryMerge(const char* form, const char* text, const MergeWeight& weight_of) {
    TryBySize(Text("splits/merge {}", form), text, [&](const Row& row, int64_t size) {
      // A row that is right but for a factor would fit any merge that changes little.
      if (std::isfinite(row.sink) &&
          row.Misfit(row.reference, row.Gain(row.reference)) <= kRounding)
        return double{INFINITY};
      Numbers sum(row.out.size());
      double total = 0;
      for (const SplitState& split : SplitsOf(row, size)) {
        const double weight = weight_of(split);
        SumsOf(row).AddOutput(split.keys, weight / split.weight, sum);
        total += weight;
      }
      // Where the sink joins a wrong merge is not known.
      return row.Misfit(sum, std::isfinite(row.sink) ? row.Gain(sum) : 1 / total);
    });
  }

  const std::vector<SplitState>& SplitsOf(const Row& row, int64_t size) {
    const auto [entry, is_new] = splits_.try_emplace({row.index, size});
    const double whole = AddLogs(row.lse, row.sink);
    for (int64_t first = 0; is_new && first < row.band.end; first += size) {
      const KeyRange keys = {std::max(first, row.band.begin), std::min(first + size, row.band.end)};
      const double weight = SumsOf(row).Weight(keys);
      if (keys.Size() <= 0 || !(weight > 1e-12)) continue;
      const double top =
          *std::max_element(row.scores.begin() + keys.begin, row.scores.begin() + keys.end);
      entry->second.push_back({keys, weight, top - whole, whole + std::log(weight)});
    }
    return entry->second;
  }

  // Each split is merged by the LSE that its own maximum and sum give.
  static Numbers WithoutRescale(const Row& row, int64_t tile, int64_t split_size, Lost lost) {
    const double whole = AddLogs(row.lse, row.sink);
    Numbers weights(row.weights.size());
    double total = std::exp(row.sink - whole);
    for (int64_t first = 0; first < row.band.end; first += split_size) {
      const KeyRange split = {std::max(first, row.band.begin),
                              std::min(first + split_size, row.band.end)};
      double top = -INFINITY;
      for (int64_t start = first; start < split.end; start += tile) {
        const KeyRange keys = {std::max(start, split.begin), std::min(start + tile, split.end)};
        for (int64_t key = keys.begin; key < keys.end; ++key) top = std::max(top, row.scores[key]);
        for (int64_t key = keys.begin; key < keys.end; ++key)
          weights[key] = row.Sees(key) ? std::exp(row.scores[key] - top) : 0;
      }
      const double last = std::exp(top - whole);
      for (int64_t key = split.begin; key < split.end; ++key) {
        const double unscaled = weights[key] * last;
        total += lost == Lost::kOutput ? row.weights[key] : unscaled;
        weights[key] = lost == Lost::kSum ? row.weights[key] : unscaled;
      }
    }
    for (double& weight : weights) weight /= total;
    return row.Mix(weights);
  }

  Guesses& guesses_;
  std::vector<RunSums> sums_;
  std::vector<std::optional<KeyRuns>> runs_;
  std::map<std::pair<int64_t, int64_t>, std::vector<SplitState>> splits_;  // By row and size.
};

}  // namespace

void GuessSplits(Guesses& guesses) {
  if (!guesses.CanTestFits()) return;
  SplitGuesses splits(guesses);
  splits.OfEdges();
  splits.OfMerges();
  if (guesses.Rows().front().length <= kLongestFitted) splits.OfRescales();
  if (!guesses.Has(Insight::kKind)) splits.OfRuns();
}

}  // namespace lastbit::symptoms
