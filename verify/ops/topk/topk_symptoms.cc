#include "verify/ops/topk/topk_symptoms.h"

#include <algorithm>
#include <functional>
#include <set>

#include "emulator/attention/problem.h"
#include "emulator/indexer/replay.h"
#include "emulator/topk/topk.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr size_t kMostStudiedLists = 8;

// Positions count from the span's start.
struct FailedList {
  int64_t length = 0;
  int64_t span_begin = 0;
  std::span<const float> logits;
  std::vector<int64_t> entries;  // But for -1.
  std::set<int64_t> chosen;      // Of those, the ones in the span.
  std::vector<int64_t> right;
  std::vector<int64_t> missed;  // Keys that beat a chosen one, or that a short list lacks.
  float worst_chosen = INFINITY;
};

FailedList ListOfToken(const TopkProblem& problem, int64_t token, std::span<const int64_t> given,
                       std::span<const int64_t> right) {
  const KeySpan& span = problem.spans[token];
  const int64_t first = span.begin - problem.Origin(token);
  FailedList list;
  list.length = std::max<int64_t>(span.Length(), 0);
  list.span_begin = span.begin;
  list.logits =
      std::span(problem.logits).subspan(token * problem.columns + span.begin, list.length);
  for (int64_t i = token * problem.k; i < (token + 1) * problem.k; ++i) {
    if (right[i] != kNoKey) list.right.push_back(right[i] - first);
    if (given[i] == kNoKey) continue;
    const int64_t key = list.entries.emplace_back(given[i] - first);
    if (key < 0 || key >= list.length) continue;
    list.chosen.insert(key);
    list.worst_chosen = std::min(list.worst_chosen, list.logits[key]);
  }
  for (const int64_t key : list.right) {
    const bool is_due =
        list.logits[key] > list.worst_chosen || list.chosen.size() < list.right.size();
    if (is_due && !list.chosen.contains(key)) list.missed.push_back(key);
  }
  return list;
}

bool IsRightButFor(const FailedList& list, int64_t offset) {
  std::vector<int64_t> entries = list.entries;
  std::ranges::sort(entries);
  return offset != 0 && !entries.empty() &&
         std::ranges::equal(entries, list.right,
                            [&](int64_t entry, int64_t key) { return entry == key + offset; });
}

// Whether the chosen keys are the best by another measure.
bool IsRankedBy(const FailedList& list, const std::function<double(float)>& rank) {
  double worst = INFINITY;
  for (const int64_t key : list.chosen) worst = std::min(worst, rank(list.logits[key]));
  for (int64_t key = 0; key < list.length; ++key) {
    if (!list.chosen.contains(key) && rank(list.logits[key]) > worst) return false;
  }
  return list.chosen.size() == list.right.size();
}

// Whether many keys that 16 bits cannot tell from the last chosen one are ranked rightly, before
// the first that is not.
bool IsRankedUpToALimit(const FailedList& list) {
  constexpr int64_t kFewestRanked = 32;
  const auto coarse = [](float logit) {
    return RoundTo(logit, kBf16, Rounding::kTowardZero, Overflow::kNonFinite);
  };
  int64_t ranked = 0;
  for (int64_t key = 0; key < list.length; ++key) {
    if (list.chosen.contains(key)) continue;
    if (list.logits[key] > list.worst_chosen) break;
    ranked += list.logits[key] < list.worst_chosen &&
                      coarse(list.logits[key]) == coarse(list.worst_chosen)
                  ? 1
                  : 0;
  }
  return ranked >= kFewestRanked;
}

}  // namespace

std::vector<Symptom> TopkSymptoms(const Case& failed, const CaseResult& result,
                                  const Profile& profile) {
  TopkProblem problem = ResolveTopk(failed);
  if (problem.fused)
    problem.logits = ReplayIndexer(*problem.fused, profile.indexer.value_or(IndexerRecipe()), {});
  const std::vector<int64_t> given = ReadIntegers(failed.Require("topk_indices"), "topk_indices");
  const std::vector<int64_t> right = SelectTopk(problem);
  std::vector<FailedList> lists;
  for (int64_t token = 0; token < std::ssize(result.row_ratios) && lists.size() < kMostStudiedLists;
       ++token) {
    if (result.row_ratios[token] > 1) lists.push_back(ListOfToken(problem, token, given, right));
  }
  if (lists.empty()) return {};

  std::vector<Symptom> symptoms;
  const auto add_if = [&](const char* key, Insight insight, const std::string& text,
                          const std::function<bool(const FailedList&)>& holds) {
    if (std::ranges::all_of(lists, holds)) symptoms.push_back({key, insight, text});
  };
  const FailedList& first = lists.front();
  using enum Insight;
  add_if("indices/origin", kCause,
         "The right keys are chosen, but their indices count from the wrong start: the row's or "
         "the span's",
         [](const FailedList& list) {
           return IsRightButFor(list, list.span_begin) || IsRightButFor(list, -list.span_begin);
         });
  add_if("indices/off by one", kCause,
         "The right keys are chosen, but their indices are off by one",
         [](const FailedList& list) { return IsRightButFor(list, 1) || IsRightButFor(list, -1); });
  add_if("indices/one past", kCause, "Lists hold the key just past the end of their span",
         [](const FailedList& list) {
           return !list.entries.empty() && std::ranges::max(list.entries) == list.length;
         });
  add_if("indices/padding", kCause,
         "Where a span has fewer than top_k keys, the spare entries are not -1",
         [](const FailedList& list) {
           return list.missed.empty() && list.entries.size() > list.right.size();
         });
  add_if("indices/outside", kKind, "Lists hold indices outside their token's span",
         [](const FailedList& list) {
           return std::ranges::any_of(list.entries,
                                      [&](int64_t key) { return key < 0 || key >= list.length; });
         });
  add_if("indices/repeated", kKind, "Lists hold a key more than once", [](const FailedList& list) {
    return std::set(list.entries.begin(), list.entries.end()).size() < list.entries.size();
  });
  if (!symptoms.empty() || first.missed.empty()) return symptoms;

  add_if("choice/last", kCause, "The last key of a span is never chosen",
         [](const FailedList& list) { return list.missed == std::vector{list.length - 1}; });
  add_if("choice/limit", kCause,
         Text("Where many logits are nearly equal, only the first are ranked: later ones are left "
              "out although they beat "
              "chosen keys (from key {} of {} on), as when a buffer of candidates fills up",
              first.missed.front(), first.length),
         IsRankedUpToALimit);
  if (!symptoms.empty()) return symptoms;
  add_if("choice/magnitude", kCause,
         "Keys are ranked by the magnitude of their logits, or negative logits in reverse",
         [](const FailedList& list) {
           return IsRankedBy(list, [](float logit) { return std::fabs(logit); });
         });
  add_if("choice/16 bits", kCause,
         "Keys are ranked by their logits rounded to 16 bits, so near ties go the wrong way",
         [](const FailedList& list) {
           return std::ranges::any_of(
               std::array{Rounding::kNearestEven, Rounding::kTowardZero}, [&](Rounding mode) {
                 return IsRankedBy(list,
                                   [&](float logit) {
                                     return RoundTo(logit, kBf16, mode, Overflow::kNonFinite);
                                   }) ||
                        IsRankedBy(list, [&](float logit) {
                          return RoundTo(logit, kFp16, mode, Overflow::kNonFinite);
                        });
               });
         });
  add_if("choice/short", kKind,
         Text("Lists hold too few keys ({} where {} are due)", first.chosen.size(),
              first.right.size()),
         [](const FailedList& list) { return list.chosen.size() < list.right.size(); });
  add_if("choice/late", kKind,
         Text("Keys late in a row are left out although they beat chosen ones (all that are missed "
              "lie at {} or later, of {}), as when a buffer of candidates fills up",
              first.missed.front(), first.length),
         [](const FailedList& list) {
           return list.missed.size() > 2 && 4 * list.missed.front() > list.length &&
                  4 * std::ranges::count_if(list.right, [&](int64_t key) {
                    return key < list.missed.front();
                  }) > std::ssize(list.right);
         });
  symptoms.push_back({"choice/any", kKind,
                      Text("Keys are left out although they beat chosen ones (such as key {} of "
                           "{}, with the logit {:.6g}, for one with {:.6g})",
                           first.missed.front(), first.length, first.logits[first.missed.front()],
                           first.worst_chosen)});
  return symptoms;
}

}  // namespace lastbit
