#include <cfloat>

#include "support/text.h"
#include "verify/ops/attention/symptoms/descriptions.h"

namespace lastbit::symptoms {
namespace {

constexpr double kExpOverflow = 88.7;  // In fp32.
constexpr double kExpUnderflow = -87.3;

bool IsBroken(float value) { return !std::isfinite(value); }

double LargestProduct(const Row& row) {
  double largest = 0;
  for (int64_t key = row.band.begin; key < row.band.end; ++key) {
    if (row.Sees(key)) largest = std::max(largest, std::fabs(row.scaled[key]));
  }
  return largest / std::fabs(row.problem->score.scale);
}

// Of the sums that a kernel has before it divides.
double LargestSum(const Row& row) {
  double largest = 1;
  for (const double value : row.reference) largest = std::max(largest, std::fabs(value));
  return largest * std::exp(AddLogs(row.lse, row.sink) - row.top);
}

double FirstTileTop(const Row& row) {
  const auto begin = row.scores.begin() + row.band.begin;
  return *std::max_element(begin, begin + std::min<int64_t>(row.band.Size(), 16));
}

bool HasSpoiltKey(const Row& row, KeyRange keys) {
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    if (row.list->IsSpoilt(key)) return true;
  }
  return false;
}

class BrokenRows {
 public:
  BrokenRows(const std::vector<Row>& rows, const std::vector<Row>& passed)
      : rows_(rows), passed_(passed), first_(rows.front()) {}

  std::vector<Symptom> OfNan() {
    const auto infinite = [](float value) { return std::isinf(value); };
    const bool has_infinity = std::ranges::any_of(first_.channels, infinite);
    const std::string what =
        has_infinity ? "The output overflows to infinity" : "The output is NaN";
    If("nan/empty", "Rows that see no key give NaN, as 0/0 does, where 0 is right",
       [](const Row& row) { return row.seen == 0; });
    If("nan/sink", what + " where the sink is infinite",
       [](const Row& row) { return !row.problem->sinks.empty() && std::isinf(row.sink); });
    AddChannelRange();
    if (first_.seen > 0) AddOverflows(what);
    If("nan/tail",
       "The output is NaN where the unused tail of the last page holds NaN, as when the kernel "
       "reads past a request's last key",
       [](const Row& row) {
         return HasSpoiltKey(row, {row.length, row.list->Size()});
       });
    If("nan/hidden", "The output is NaN where keys that the row must not see hold NaN",
       [](const Row& row) {
         return HasSpoiltKey(row, {0, row.length});
       });
    If("nan/masked tile",
       what +
           " in rows from which keys are hidden, as when a tile or split that is wholly masked "
           "computes -inf minus -inf, or 0/0",
       [](const Row& row) { return row.seen > 0 && row.seen < row.length; });
    symptoms_.push_back(
        {"nan/any", Insight::kBare, "The output is NaN or infinite, or was never written"});
    return std::move(symptoms_);
  }

  std::vector<Symptom> OfZeros() {
    If("zeros/underflow",
       Text("The output is 0 in rows whose scores are all very low (the top one is {:.4g}), as "
            "when every weight underflows against a maximum that starts at 0, or that a wholly "
            "masked split reports as 0",
            first_.top),
       [](const Row& row) { return row.top < kExpUnderflow; });
    If("zeros/overflow",
       Text("The output is 0 in rows with large scores (the top one is {:.4g}), as when the "
            "denominator overflows",
            first_.top),
       [](const Row& row) { return row.top > kExpOverflow; });
    symptoms_.push_back(
        {"zeros/any", Insight::kDescription,
         "Rows that have keys come out as 0, as if they were skipped or never written"});
    return std::move(symptoms_);
  }

 private:
  void If(const char* key, const std::string& text, const std::function<bool(const Row&)>& holds) {
    if (std::ranges::all_of(rows_, holds)) symptoms_.push_back({key, Insight::kCircumstance, text});
  }

  void IfOnly(const char* key, const std::string& text,
              const std::function<bool(const Row&)>& holds) {
    if (passed_.empty() || !std::ranges::all_of(passed_, holds)) If(key, text, holds);
  }

  void AddChannelRange() {
    const auto range_of = [](const Row& row) {
      const auto begin = std::ranges::find_if(row.channels, IsBroken);
      const auto end = std::find_if_not(begin, row.channels.end(), IsBroken);
      const bool is_all = std::none_of(end, row.channels.end(), IsBroken);
      return std::pair(begin - row.channels.begin(), is_all ? end - row.channels.begin() : 0);
    };
    const auto [begin, end] = range_of(first_);
    if (end - begin < 8 || end - begin == std::ssize(first_.channels)) return;
    If("channels/nan",
       Text("Channels {} to {} of the {} in a row are NaN or were never written", begin, end - 1,
            first_.channels.size()),
       [&](const Row& row) { return range_of(row) == range_of(first_); });
  }

  void AddOverflows(const std::string& what) {
    const double half = kFp16.Max();
    IfOnly(
        "nan/large scores",
        Text("{} in rows with large scores (the top one is {:.4g}), as when exp overflows because "
             "the maximum is not subtracted",
             what, first_.top),
        [](const Row& row) { return row.top > kExpOverflow - 10; });
    IfOnly(
        "nan/low scores",
        Text(
            "{} in rows whose scores are all very low (the top one is {:.4g}), as when the maximum "
            "starts at 0, every weight underflows and the row is 0/0",
            what, first_.top),
        [](const Row& row) { return row.seen > 0 && row.top < kExpUnderflow; });
    If("nan/large products",
       Text("{} in rows where q.k reaches {:.3g}, as when that overflows fp16, whose largest "
            "number is 65504",
            what, LargestProduct(first_)),
       [&](const Row& row) { return LargestProduct(row) > half; });
    If("nan/large sink",
       what +
           " where the sink is over 88 above the scores, as when its exponential overflows because "
           "the maximum leaves the sink out",
       [](const Row& row) { return row.sink - row.top > kExpOverflow; });
    If("nan/rising scores",
       what +
           " where a later score is far above the first ones, as when exp overflows against a "
           "maximum that is not kept up",
       [](const Row& row) {
         return row.seen > 0 && row.top - FirstTileTop(row) > 11 &&
                std::isfinite(FirstTileTop(row)) && row.weighty * 4 < row.seen;
       });
    If("nan/large sums",
       Text("{} in rows whose sums reach {:.3g} before they are divided, as when that overflows "
            "fp16, whose largest number is 65504",
            what, LargestSum(first_)),
       [&](const Row& row) { return row.seen > 0 && LargestSum(row) > half; });
    const double cap = first_.problem->score.softcap;
    If("nan/tanh",
       what +
           " where scores are far beyond the soft cap, as when tanh is built from an exponential "
           "that overflows",
       [&](const Row& row) {
         return cap > 0 && 2 * LargestProduct(row) * row.problem->score.scale / cap > kExpOverflow;
       });
  }

  const std::vector<Row>& rows_;
  const std::vector<Row>& passed_;
  const Row& first_;
  std::vector<Symptom> symptoms_;
};

}  // namespace

std::vector<Symptom> DescribeBrokenRows(const std::vector<Row>& rows,
                                        const std::vector<Row>& passed) {
  BrokenRows broken(rows, passed);
  return std::ranges::any_of(rows.front().channels, IsBroken) ? broken.OfNan() : broken.OfZeros();
}

}  // namespace lastbit::symptoms
