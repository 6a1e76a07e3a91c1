#include "verify/ops/attention/symptoms/attention_failures.h"

#include "numerics/convert.h"
#include "verify/ops/attention/symptoms/attention_facts.h"
#include "verify/ops/attention/symptoms/descriptions.h"
#include "verify/ops/attention/symptoms/guesses.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace symptoms {
namespace {

constexpr size_t kMostRows = 8;               // Of each sort.
constexpr int64_t kMostStudiedKeys = 12'000;  // Over all rows of a sort, but for the first few.
constexpr size_t kFewestRows = 3;
constexpr int64_t kLongestStudied = 1 << 20;

enum class Content { kNumbers, kBroken, kZeros };

// Rows of about a hundred keys tell the most for the work.
double DistanceFromTelling(int64_t length) {
  return std::fabs(std::log2((static_cast<double>(length) + 0.5) / 100));
}

// The failed rows that were sampled, by what they hold, the most telling first.
std::map<Content, std::vector<int64_t>> FailedRowsOf(const RowReader& reader,
                                                     std::span<const float> row_ratios) {
  const AttentionProblem& problem = reader.Problem();
  const CallFacts sample(row_ratios, problem.Rows());
  std::vector<std::pair<double, int64_t>> ranked;
  std::map<int64_t, int> of_request;
  std::map<int64_t, int> of_head;
  for (const int64_t row : sample.rows) {
    const int64_t request = reader.RequestOf(row / problem.heads);
    const int64_t length = problem.requests[request].length;
    if (!(row_ratios[row] > 1) || length > kLongestStudied) continue;

    ranked.emplace_back(DistanceFromTelling(length) + 1.5 * of_request[request]++ +
                            0.5 * of_head[row % problem.heads]++,
                        row);
  }
  std::ranges::sort(ranked);
  std::map<Content, std::vector<int64_t>> rows;
  std::vector<float> out(problem.value_width);
  for (const auto& [rank, row] : ranked) {
    reader.Outputs().out.ReadElements(row, out);
    const float largest = LargestMagnitude(out);
    rows[std::isinf(largest) ? Content::kBroken
         : largest == 0      ? Content::kZeros
                             : Content::kNumbers]
        .push_back(row);
  }
  return rows;
}

std::vector<Row> ReadSome(RowReader& reader, std::span<const int64_t> indices, size_t most) {
  const AttentionProblem& problem = reader.Problem();
  std::vector<Row> rows;
  int64_t keys = 0;
  for (const int64_t index : indices) {
    const int64_t length = problem.requests[reader.RequestOf(index / problem.heads)].length;
    const bool is_needed =
        rows.empty() || (rows.size() < kFewestRows && length <= 2 * rows.front().length);
    if (rows.size() == most || (keys + length > kMostStudiedKeys && !is_needed)) continue;
    keys += length;
    rows.push_back(reader.Read(index));
  }
  return rows;
}

std::vector<Symptom> ExplainNumbers(RowReader& reader, std::vector<Row> rows) {
  const auto is_empty = [](const Row& row) { return row.seen == 0; };
  if (!std::ranges::all_of(rows, is_empty)) std::erase_if(rows, is_empty);
  if (rows.size() > kMostRows) rows.resize(kMostRows);
  Guesses guesses(reader, std::move(rows));
  GuessMasks(guesses);
  GuessKeyRanges(guesses);
  GuessRowFactors(guesses);
  GuessScores(guesses);
  GuessChannels(guesses);
  if (!guesses.Has(Insight::kCause)) GuessUnderflow(guesses);
  if (!guesses.Has(Insight::kCause)) GuessSources(guesses);
  if (!guesses.Has(Insight::kCause)) GuessTables(guesses);
  if (!guesses.Has(Insight::kCause)) GuessSplits(guesses);
  return guesses.Has(Insight::kKind) ? guesses.Take() : DescribeWrongRows(reader, guesses.Rows());
}

// The same heads of their requests' last queries, where those passed.
std::vector<Row> PassedLastQueries(RowReader& reader, const std::vector<Row>& rows,
                                   std::span<const float> row_ratios) {
  std::vector<Row> passed;
  for (const Row& row : rows) {
    const int64_t last = row.index + (row.queries - 1 - row.query) * reader.Problem().heads;
    if (row_ratios[last] <= 1) passed.push_back(reader.Read(last));
  }
  return passed;
}

std::vector<Symptom> MeasureRows(RowReader& reader, std::span<const float> row_ratios) {
  std::map<Content, std::vector<int64_t>> failed = FailedRowsOf(reader, row_ratios);
  std::vector<Row> finite = ReadSome(reader, failed[Content::kNumbers], 2 * kMostRows);
  std::vector<Row> zeros;
  // An empty row is right to be zeros, and may fail by its LSE.
  for (Row& row : ReadSome(reader, failed[Content::kZeros], kMostRows))
    (row.error > 0 ? zeros : finite).push_back(std::move(row));

  std::vector<Symptom> symptoms;
  const auto add = [&](std::vector<Symptom> more) {
    std::ranges::move(more, std::back_inserter(symptoms));
  };
  const auto is_right = [](const Row& row) { return row.error <= kRounding; };
  const auto has_wrong_lse = [&](const Row& row) { return LseError(reader, row) != 0; };
  if (!std::ranges::all_of(finite, is_right)) {
    // Rows that are nearly right stay if they are the most: a small error needs them all.
    if (2 * std::ranges::count_if(finite, is_right) < std::ssize(finite) ||
        std::ranges::any_of(finite, [](const Row& row) { return row.error > 3 * kRounding; })) {
      std::erase_if(finite, is_right);
    }
    add(ExplainNumbers(reader, std::move(finite)));
  } else if (!failed[Content::kBroken].empty() || !zeros.empty()) {
    finite.clear();  // Their errors are the lesser ones.
  } else if (std::ranges::any_of(finite, has_wrong_lse)) {
    std::vector<Row> wrong = finite;
    std::erase_if(wrong, std::not_fn(has_wrong_lse));
    add(DescribeWrongLses(reader, wrong));
    // A small error in the scores shows in the LSE first.
    std::vector<Symptom> of_outputs = ExplainNumbers(reader, std::move(finite));
    if (std::ranges::any_of(of_outputs, &Symptom::Explains)) symptoms = std::move(of_outputs);
  } else if (!finite.empty()) {
    add(ExplainNumbers(reader, std::move(finite)));
  }
  if (!failed[Content::kBroken].empty()) {
    const std::vector<Row> broken = ReadSome(reader, failed[Content::kBroken], kMostRows);
    add(DescribeBrokenRows(broken, PassedLastQueries(reader, broken, row_ratios)));
  }
  if (!zeros.empty()) add(DescribeBrokenRows(zeros));
  return symptoms;
}

class AttentionFailures final : public FailureModel {
 public:
  std::vector<Symptom> Measure(const Case& failed, const CaseResult& result,
                               const Profile& profile) const override {
    RowReader reader(failed, profile.contract, result.dequantization);
    if (std::ssize(result.row_ratios) != reader.Problem().Rows()) return {};
    std::vector<Symptom> symptoms = MeasureRows(reader, result.row_ratios);
    // Bits may differ from a recipe's where nothing is wrong beyond rounding.
    if (result.tier == Tier::kExact) {
      std::erase_if(symptoms, [](const Symptom& symptom) {
        return symptom.key.ends_with("/noisy") || symptom.key == "wrong/any";
      });
    }
    return symptoms;
  }

  CallFacts FactsOf(const Case& call, const CaseResult& result,
                    const Profile& profile) const override {
    return AttentionFacts(call, ResolveAttention(call, profile.contract.conventions),
                          result.row_ratios);
  }

  std::vector<Simplification> Simplifications(const Case& failed, const CaseResult& result,
                                              const Profile& profile) const override {
    const AttentionProblem problem = ResolveAttention(failed, profile.contract.conventions);
    const auto distance_of = [&](const Request& request) {
      // With no row to go by, the longest is the likeliest.
      if (result.row_ratios.empty()) return -static_cast<double>(request.length);
      const auto rows =
          std::span(result.row_ratios)
              .subspan(request.first_token * problem.heads, request.tokens * problem.heads);
      const bool fails = std::ranges::any_of(rows, [](float ratio) { return ratio > 1; });
      return fails ? DistanceFromTelling(request.length) : INFINITY;
    };
    const auto chosen = std::ranges::min_element(problem.requests, {}, distance_of);
    const auto keys =
        static_cast<double>(chosen->length - std::ranges::count(chosen->page_starts, kNoKey));
    const Adjustments alike = {{"keys", keys}, {"queries", static_cast<double>(chosen->tokens)}};
    Adjustments alone = alike;
    alone.insert(alone.begin(), {"requests", 1});
    // On witness inputs one key shows, so thresholds come out exact. Dense ones tell the values.
    return {{alone}, {alike}, {{{"nan", 0}}}, {{{"dense", 1}}, false}, {{{"witness", 1}}}};
  }
};

}  // namespace
}  // namespace symptoms

const FailureModel& AttentionFailureModel() {
  static const symptoms::AttentionFailures kModel;
  return kModel;
}

}  // namespace lastbit
