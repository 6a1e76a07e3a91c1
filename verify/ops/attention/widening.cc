#include "verify/ops/attention/widening.h"

#include "numerics/convert.h"

namespace lastbit {
namespace {

bool Holds(const Format& format, const RowSource& source, int64_t rows, int width) {
  std::vector<float> values(width);
  std::vector<float> rounded;
  for (int64_t row = 0; row < rows; ++row) {
    source.ReadElements(row, values);
    rounded = values;
    RoundArray(rounded, format, Overflow::kNonFinite);
    if (rounded != values) return false;
  }
  return true;
}

}  // namespace

std::optional<std::string> WideningNote(const AttentionProblem& problem,
                                        std::span<const RowTile> tiles,
                                        const StoredOutputs& outputs, const Standard& standard,
                                        const Execution& execution) {
  for (const Format& format : {kBf16, kFp16}) {
    const bool out = problem.out_format == kFp32 &&
                     Holds(format, outputs.out, problem.Rows(), problem.value_width);
    const bool queries = problem.query_format == kFp32 &&
                         Holds(format, problem.queries, problem.Rows(), problem.qk_width);
    if (!out && !queries) continue;
    AttentionProblem narrow = problem;
    if (out) narrow.out_format = format;
    if (queries) narrow.query_format = format;
    const Judgement judged =
        Judge(*MakeJudge(narrow, outputs, execution.gpu), tiles, standard, execution);
    if (judged.Failed() || judged.Blind()) continue;
    const std::string_view one = out ? "outputs" : "queries";
    return Text(
        "The {0} are fp32, but every one is a number of {1}, and as {1} the case passes. If they "
        "were widened, as by .float(), give them in the kernel's own type: it sets the budget.",
        out && queries ? "queries and outputs" : one, format.name);
  }
  return std::nullopt;
}

}  // namespace lastbit
