#include <numbers>

#include <numeric>
#include "numerics/format.h"
#include "support/text.h"
#include "verify/ops/attention/symptoms/descriptions.h"

namespace lastbit::symptoms {
namespace {

double LseUnit(const AttentionProblem& problem) {
  return problem.lse_base == LseBase::kTwo ? std::numbers::ln2 : 1;
}

double RightLse(const Row& row) {
  return row.problem->lse_sink == LseSink::kIncluded ? AddLogs(row.lse, row.sink) : row.lse;
}

double StoredLseOf(const RowReader& reader, const Row& row) {
  return reader.Outputs().lse[row.index] * LseUnit(reader.Problem());
}

// What a merge takes as its maximum, for a row in one split and in each of a few equal ones.
Numbers LargestPartLses(const Row& row) {
  Numbers largest;
  for (const int64_t count : {1, 2, 3, 4, 8}) {
    const int64_t size = (row.length + count - 1) / count;
    double most = row.sink;
    for (int64_t first = 0; first < row.length; first += size) {
      const auto part = std::span(row.weights).subspan(first, std::min(size, row.length - first));
      most = std::max(most,
                      AddLogs(row.lse, row.sink) + std::log(std::reduce(part.begin(), part.end())));
    }
    largest.push_back(most);
  }
  return largest;
}

// Whether the kernel's LSE is this one, but for rounding.
bool IsLse(const RowReader& reader, const Row& row, double lse) {
  const double stored = StoredLseOf(reader, row);
  if (!std::isfinite(lse) || !std::isfinite(stored)) return std::isinf(lse) && std::isinf(stored);
  const double noise = 4 * row.score_noise + 2 * reader.Outputs().lse_format.HalfUlp(lse) +
                       std::min(reader.Problem().query_format.UnitRoundoff(), 0.02);
  return std::fabs(stored - lse) <= noise;
}

}  // namespace

double LseError(const RowReader& reader, const Row& row) {
  if (reader.Outputs().lse.empty()) return 0;
  // Each origin of ALiBi has an LSE of its own.
  for (const int64_t zero :
       {row.alibi_zero, row.length - 1, row.length - row.queries, row.query, int64_t{0}}) {
    if (IsLse(reader, row, RightLse(row) + row.slope * static_cast<double>(row.alibi_zero - zero)))
      return 0;
  }
  const double error = StoredLseOf(reader, row) - RightLse(row);
  return std::isnan(error) ? INFINITY : error;
}

std::vector<Symptom> DescribeWrongLses(RowReader& reader, const std::vector<Row>& rows) {
  const AttentionProblem& problem = reader.Problem();
  const Row& first = rows.front();
  const double unit = LseUnit(problem);
  const std::string example = Text("{:.5g} where {:.5g} is right",
                                   StoredLseOf(reader, first) / unit, RightLse(first) / unit);
  std::vector<Symptom> symptoms;
  const auto add_if = [&](const char* form, Insight insight, const std::string& text,
                          const std::function<bool(const Row&)>& holds) {
    if (std::ranges::all_of(rows, holds))
      symptoms.push_back({Text("lse/{}", form), insight,
                          Text("Only the LSE is wrong{} {} ({})",
                               text.starts_with("in ") ? "," : ":", text, example)});
  };
  const auto guess = [&](const char* form, const std::string& text,
                         const std::function<double(const Row&)>& lse) {
    add_if(form, Insight::kCause, text,
           [&](const Row& row) { return row.seen > 0 && IsLse(reader, row, lse(row)); });
  };
  const auto sum_of = [](const Row& row) { return RightLse(row) - row.top; };
  using std::numbers::ln2;
  using std::numbers::log2e;
  guess("base 2", "it is in base 2", [](const Row& row) { return RightLse(row) * log2e; });
  guess("base e", "it is multiplied by ln 2 once too often",
        [](const Row& row) { return RightLse(row) * ln2; });
  guess("sink",
        problem.lse_sink == LseSink::kIncluded ? "it leaves out the sink" : "it includes the sink",
        [&](const Row& row) {
          return problem.lse_sink == LseSink::kIncluded ? row.lse : AddLogs(row.lse, row.sink);
        });
  guess("no maximum", "it is the logarithm of the sum, without the maximum added back", sum_of);
  guess("maximum", "it is the maximum, without the logarithm of the sum",
        [](const Row& row) { return row.top; });
  guess("base-2 maximum", "it adds a maximum in base 2 to a logarithm in base e",
        [&](const Row& row) { return row.top * log2e + sum_of(row); });
  guess("base-2 logarithm", "it adds a logarithm in base 2 to a maximum in base e",
        [&](const Row& row) { return row.top + sum_of(row) * log2e; });
  guess("unscaled maximum", "its maximum lacks the factor sm_scale",
        [&](const Row& row) { return row.top / problem.score.scale + sum_of(row); });
  guess("base-2 merge", "the merge adds a logarithm in base 2 to a maximum in base e",
        [&](const Row& row) {
          for (const double largest : LargestPartLses(row)) {
            const double merged = largest + (RightLse(row) - largest) * log2e;
            if (IsLse(reader, row, merged)) return merged;
          }
          return double{NAN};
        });
  for (const double before : {problem.score.scale, 1.0}) {
    guess("rounded scores", "it fits scores that are rounded to 16 bits", [&](const Row& row) {
      double lse = problem.lse_sink == LseSink::kIncluded ? row.sink : -INFINITY;
      for (int64_t key = row.band.begin; key < row.band.end; ++key) {
        const double x = RoundTo(row.scaled[key] / before, problem.query_format,
                                 Rounding::kNearestEven, Overflow::kSaturate);
        if (row.Sees(key)) lse = AddLogs(lse, row.Score(key, x * before));
      }
      return lse;
    });
  }
  guess("negated", "it has the wrong sign", [](const Row& row) { return -RightLse(row); });
  add_if("16 bits", Insight::kCause, "it is rounded to 16 bits", [&](const Row& row) {
    const double stored = reader.Outputs().lse[row.index];
    return std::ranges::any_of(std::array{&kBf16, &kFp16}, [&](const Format* format) {
      return std::isfinite(stored) &&
             stored == RoundTo(stored, *format, Rounding::kNearestEven, Overflow::kSaturate) &&
             std::fabs(stored - RightLse(row) / unit) <= 2 * format->HalfUlp(stored);
    });
  });
  const auto of_row = [&](const Row& row, int64_t index) {
    const bool is_short = problem.requests[reader.RequestOf(index / problem.heads)].length <= 8192;
    return is_short ? RightLse(reader.Reference(index, row.list->Columns())) : NAN;
  };
  guess("transposed", "it is laid out as [heads, tokens]", [&](const Row& row) {
    return of_row(row, row.index % problem.tokens * problem.heads + row.index / problem.tokens);
  });
  guess(
      "request transposed", "each request's is laid out as [heads, queries]", [&](const Row& row) {
        const int64_t own = row.query * problem.heads + row.head;
        return of_row(row, row.index - own + own % row.queries * problem.heads + own / row.queries);
      });
  guess("first head", "every head has that of head 0",
        [&](const Row& row) { return of_row(row, row.token * problem.heads); });
  guess("first query", "every query has that of its request's first",
        [&](const Row& row) { return of_row(row, row.index - row.query * problem.heads); });
  const double offset = StoredLseOf(reader, first) - RightLse(first);
  if (rows.size() > 1 && std::isfinite(offset) && std::fabs(offset) > 0.05) {
    const size_t known = symptoms.size();
    guess("offset", Text("it is off by {:+.3g} in every row", offset / unit),
          [&](const Row& row) { return RightLse(row) + offset; });
    if (symptoms.size() > known) symptoms.back().size = offset;
  }
  add_if("empty", Insight::kCause, "in rows that see no key",
         [](const Row& row) { return row.seen == 0; });
  add_if("overflow", Insight::kCircumstance,
         "it overflows where the sink is over 88 above the scores", [&](const Row& row) {
           return !std::isfinite(StoredLseOf(reader, row)) && row.sink - row.top > 88;
         });
  add_if("nan", Insight::kCircumstance, "it is NaN or infinite, or was never written",
         [&](const Row& row) { return !std::isfinite(StoredLseOf(reader, row)); });
  add_if("small", Insight::kCircumstance,
         "it is too small, as if it covered only some keys or splits",
         [&](const Row& row) { return StoredLseOf(reader, row) < RightLse(row); });
  add_if("large", Insight::kCircumstance, "it is too large",
         [&](const Row& row) { return StoredLseOf(reader, row) > RightLse(row); });
  symptoms.push_back({"lse/any", Insight::kBare, Text("Only the LSE is wrong ({})", example)});
  return symptoms;
}

}  // namespace lastbit::symptoms
