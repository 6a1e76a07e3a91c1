#include "verify/ops/attention/traits/conventions.h"

#include "numerics/convert.h"
#include "verify/ops/attention/excluded_inputs.h"
#include "verify/ops/attention/traits/sampled_call.h"

namespace lastbit {
namespace {

// What the rows that failed hold.
struct FailedRows {
  bool empty_with_nan = false;
  bool empty_with_numbers = false;  // Other than zeros.
  bool nan_by_tail = false;
  bool nan_by_unseen_key = false;
  bool nan_by_sink = false;
};

bool SeesKey(const AttentionProblem& problem, const RowTile& tile, int lane) {
  for (int64_t at = 0; at < tile.visible[lane]; ++at) {
    if (Sees(problem, tile, lane, at) && KeyRow(problem, tile, at) != kNoKey) return true;
  }
  return false;
}

FailedRows SurveyFailedRows(const CallTiles& call, std::span<const float> row_ratios) {
  const AttentionProblem& problem = call.problem;
  const std::vector<bool> spoilt_tail = RowsWithSpoiltTail(problem);
  const std::vector<bool> spoilt_key = RowsWithSpoiltUnseenKey(problem);
  const std::vector<bool> infinite_sink = RowsWithInfiniteSink(problem);
  FailedRows found;
  std::vector<float> out(problem.value_width);
  for (const RowTile& tile : RowTiles(problem)) {
    for (int lane = 0; lane < tile.size; ++lane) {
      const int64_t row = tile.rows[lane];
      if (row_ratios[row] <= 1) continue;
      call.outputs.out.ReadElements(row, out);
      const auto is_nan = [](float value) { return std::isnan(value); };
      const bool nan_out = std::ranges::any_of(out, is_nan);
      const bool nan_lse = !call.outputs.lse.empty() && is_nan(call.outputs.lse[row]);
      if (SeesKey(problem, tile, lane)) {
        found.nan_by_tail |= nan_out && spoilt_tail[row];
        found.nan_by_unseen_key |= nan_out && spoilt_key[row];
        found.nan_by_sink |= (nan_out || nan_lse) && infinite_sink[row];
      } else if (std::ranges::all_of(out, is_nan)) {
        found.empty_with_nan = true;
      } else if (LargestMagnitude(out) > 0) {
        found.empty_with_numbers = true;
      } else {
        found.nan_by_sink |= nan_lse && infinite_sink[row];
      }
    }
  }
  return found;
}

KernelTrait Convention(const std::string& key, const std::string& value, std::string_view what) {
  return {.name = key,
          .summary = Text("{}; that costs no accuracy.", what),
          .clauses = {{key, value}},
          .catalogued = true};
}

void AddLseConventions(const SampledCall& sample, std::vector<KernelTrait>& traits) {
  const AttentionProblem& problem = sample.Stored();
  const double stated = sample.LseMisfit();
  Conventions best = {problem.lse_base, problem.lse_sink};
  // A shortcut that is not yet known may leave some error under the right convention.
  double least = stated / 5;
  for (const LseSink sink : {problem.lse_sink, LseSink::kIncluded, LseSink::kExcluded}) {
    for (const LseBase base : AllOf<LseBase>()) {
      const double misfit = sample.LseMisfit(base, sink);
      if (!(misfit < least)) continue;
      least = misfit;
      best = {base, sink};
    }
  }
  if (best.lse_base != problem.lse_base) {
    traits.push_back(Convention("lse_base", TomlOf(best.lse_base),
                                Text("The kernel's LSE is in base {}", Name(best.lse_base))));
    // On peaked rows, a scale that is log2(e) too large comes near, but not this near.
    traits.back().certain = least < 1e-3 * stated;
    traits.back().doubtful = !traits.back().certain;
  }
  if (best.lse_sink != problem.lse_sink) {
    const bool included = best.lse_sink == LseSink::kIncluded;
    traits.push_back(
        Convention("lse_sink", TomlOf(best.lse_sink),
                   Text("The kernel's LSE {} the sink", included ? "includes" : "leaves out")));
  }
}

}  // namespace

std::vector<KernelTrait> AttentionConventions(const Case& failed, const CaseResult& result,
                                              const Contract& contract) {
  const std::shared_ptr<const CallTiles> call =
      TellingTiles(failed, contract, result.row_ratios, 2 * kTileRows);
  std::vector<KernelTrait> traits;
  if (!call->outputs.lse.empty()) {
    const Dequantization form = DequantizationsToTry(contract, call->problem).front();
    AddLseConventions(SampledCall(call, contract.query, form), traits);
  }
  const FailedRows rows = SurveyFailedRows(*call, result.row_ratios);
  // Where all rows are empty, a kernel that reads one key too many looks the same.
  const bool doubtful =
      std::ranges::all_of(result.row_ratios, [](float ratio) { return ratio > 1; });
  if (rows.empty_with_numbers && !contract.empty_rows_unwritten) {
    traits.push_back(
        Convention("empty_rows_unwritten", "true",
                   "Rows with no keys are not 0, as when they are never written or a finite mask "
                   "gives hidden keys equal weights, so callers must mask them"));
    traits.back().catalogued = false;
    traits.back().doubtful = doubtful;
  } else if (rows.empty_with_nan && !contract.empty_rows_nan) {
    traits.push_back(
        Convention("empty_rows_nan", "true",
                   "The kernel leaves NaN in rows with no keys, so callers must mask them"));
    traits.back().doubtful = doubtful;
  }
  if (rows.nan_by_tail && !contract.reads_page_tail) {
    traits.push_back(Convention("reads_page_tail", "true",
                                "The kernel reads the unused tail of a request's last page, so the "
                                "cache must hold no NaN there"));
    // A kernel that reads only some other unused slot would pass these inputs.
    traits.back().control = [conventions = contract.conventions](Case inputs) {
      FillUnusedSlots(inputs, ResolveAttention(inputs, conventions), UnusedSlots::kAllButPageTails);
      return inputs;
    };
  }
  if (rows.nan_by_unseen_key && !contract.reads_unseen_keys) {
    traits.push_back(
        Convention("reads_unseen_keys", "true",
                   "The kernel loads keys or values that its window or mask hides from every "
                   "query, so those must hold no NaN"));
  }
  if (rows.nan_by_sink && contract.infinite_sinks) {
    traits.push_back(
        Convention("infinite_sinks", "false",
                   "The kernel gives NaN for an infinite sink, so sinks must be finite"));
    traits.back().catalogued = false;
  }
  return traits;
}

}  // namespace lastbit
