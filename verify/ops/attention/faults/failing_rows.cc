#include "verify/ops/attention/faults/failing_rows.h"

#include <set>

namespace lastbit {
namespace {

constexpr size_t kMostListed = 6;

// "2, 5 to 9, 12", cut short if that is long.
std::string ListText(const std::set<int64_t>& values) {
  std::vector<std::string> runs;
  for (auto value = values.begin(); value != values.end();) {
    const int64_t first = *value;
    int64_t last = first;
    for (++value; value != values.end() && *value == last + 1; ++value) ++last;
    runs.push_back(last == first ? Text("{}", first) : Text("{} to {}", first, last));
  }
  if (runs.size() > kMostListed) {
    runs.erase(runs.begin() + kMostListed - 1, runs.end() - 1);
    runs[kMostListed - 2] = "...";
  }
  return Join(runs, ", ");
}

}  // namespace

std::string FailingRowsText(const CallContext& context, std::span<const float> row_ratios) {
  const AttentionProblem& problem = context.problem;
  if (std::ssize(row_ratios) != problem.Rows()) return "";
  int64_t failed = 0;
  std::set<int64_t> requests;
  std::set<int64_t> lengths;
  for (int64_t row = 0; row < problem.Rows(); ++row) {
    if (!(row_ratios[row] > 1)) continue;
    const int64_t request = context.RequestOf(row / problem.heads);
    ++failed;
    requests.insert(request);
    lengths.insert(problem.requests[request].length);
  }
  if (failed == 0) return "";
  if (failed == problem.Rows()) return "Every row fails.";
  return Text("The failing rows, {} of {}, are in {}{} {}. Their lengths: {}.", failed,
              problem.Rows(), problem.sparse ? "token" : "request", requests.size() > 1 ? "s" : "",
              ListText(requests), ListText(lengths));
}

}  // namespace lastbit
