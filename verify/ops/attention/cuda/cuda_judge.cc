#include "verify/ops/attention/cuda/cuda_judge.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "verify/ops/attention/cuda/waves.h"

namespace lastbit {
namespace cuda {
namespace {

std::vector<WantedRows> EveryRow(std::span<const RowTile> tiles) {
  std::vector<WantedRows> wanted;
  wanted.reserve(tiles.size());
  for (const RowTile& tile : tiles) wanted.push_back({&tile, (uint32_t{1} << tile.size) - 1});
  return wanted;
}

bool HasFiniteCache(const TileState& state) {
  return std::max(state.largest_key, state.largest_value) < std::bit_cast<uint32_t>(INFINITY);
}

void AddTallies(std::span<const Summary> summaries, Judgement& judgement) {
  constexpr std::array kChecksOfTests = {Check::kOutput, Check::kLse, Check::kRowSize};
  for (const Summary& summary : summaries) {
    for (size_t test = 0; test < kChecksOfTests.size(); ++test) {
      const auto& [check, terms, failed, row, empty_row] = summary.tests[test];
      judgement[kChecksOfTests[test]].Add({failed, ComparisonOf(check, row, empty_row, terms)});
    }
  }
}

class CudaJudge final : public TileJudge {
 public:
  CudaJudge(const Gpu& gpu, const AttentionProblem& problem, const StoredOutputs& outputs)
      : TileJudge(problem, outputs), gpu_(gpu), call_(gpu, problem, outputs) {}

  JudgeKind Kind() const override { return JudgeKind::kCuda; }

  bool IsFinite(std::span<const RowTile> tiles, const Standard& standard,
                int /*threads*/) const override {
    const std::vector<WantedRows> all = EveryRow(tiles);
    Waves waves(call_, all, standard, Job::kReference);
    waves.ForEach([] {});
    return std::ranges::all_of(waves.States(), HasFiniteCache);
  }

  JudgedRows JudgeRows(std::span<const RowTile> tiles, const Standard& standard,
                       const Execution& execution) const override {
    const DeviceArray<float> ratios(gpu_, Problem().Rows());
    const DeviceArray<JudgedRow> rows(gpu_, Problem().Rows());
    ratios.Clear();
    rows.Clear();
    JudgedRows judged;
    const std::vector<WantedRows> noisy =
        TestElements(tiles, standard, execution, ratios, rows, judged);
    if (!noisy.empty()) {
      Waves waves(call_, noisy, standard, Job::kSizes);
      waves.Common().row_ratios = ratios.Start();
      waves.ForEach([&] {
        waves.FindAllowances();
        waves.TestSizes();
        waves.Summarize();
      });
      AddTallies(waves.Summaries(), judged.judgement);
    }
    judged.judgement.row_ratios = ratios.Fetch();
    judged.rows = rows.Fetch();
    return judged;
  }

  void MeasureTrends(std::span<const WantedRows> tiles, const Standard& standard, int /*threads*/,
                     const TrendVisitor& visit) const override {
    Waves waves(call_, tiles, standard, Job::kTrends);
    waves.ForEach([&] {
      waves.FindAllowances();
      const std::vector<RowTrendBudgets> budgets = waves.BudgetTrends();
      auto next = budgets.begin();
      for (const WantedRows& wanted :
           tiles.subspan(waves.Common().first_tile, waves.Common().tile_count)) {
        for (int lane = 0; lane < wanted.tile->size; ++lane) {
          if (wanted.Has(lane)) visit(*wanted.tile, lane, *next++);
        }
      }
    });
  }

 private:
  // Returns the tiles that are noisy, and whose sizes are yet to be tested.
  std::vector<WantedRows> TestElements(std::span<const RowTile> tiles, const Standard& standard,
                                       const Execution& execution, const DeviceArray<float>& ratios,
                                       const DeviceArray<JudgedRow>& rows,
                                       JudgedRows& judged) const {
    const bool tests_pools = TestsPools(Problem(), standard);
    const size_t requests = Problem().requests.size();
    const DeviceArray<TrendFits> row_fits(gpu_, tests_pools ? Problem().Rows() : 0);
    const DeviceArray<TrendFits> pool_fits(gpu_, tests_pools ? requests + Problem().heads : 0);
    row_fits.Clear();
    const std::vector<WantedRows> all = EveryRow(tiles);
    Waves waves(call_, all, standard, Job::kElements);
    Wave& wave = waves.Common();
    wave.tests_pools = tests_pools;
    wave.row_ratios = ratios.Start();
    wave.judged_rows = rows.Start();
    wave.row_fits = row_fits.Start();
    wave.pool_fits = pool_fits.Start();
    const auto test = [&] {
      waves.FindAllowances();
      waves.LaunchWarpForEachSlot("TestElements");
      if (wave.method == BudgetMethod::kMeasured) waves.TestSizes();
      waves.Summarize();
    };
    waves.ForEach(test, execution);
    if (tests_pools) {
      gpu_.Launch(
          {"SumPools", static_cast<int64_t>(requests) + Problem().heads, kWideThreads, &wave});
      judged.fits.requests = pool_fits.Fetch();
      judged.fits.heads.assign(judged.fits.requests.begin() + static_cast<ptrdiff_t>(requests),
                               judged.fits.requests.end());
      judged.fits.requests.resize(requests);
      for (const TrendFits& head : judged.fits.heads) AddFits(head, judged.fits.whole);
    }

    std::vector<WantedRows> noisy;
    const std::vector<TileState> states = waves.States();
    for (size_t i = 0; i < states.size(); ++i) {
      if (!HasFiniteCache(states[i]) || states[i].unusable != 0) RefuseTile(tiles[i], standard);
      if (states[i].noisy != 0) noisy.push_back(all[i]);
    }
    const std::vector<Summary> summaries = waves.Summaries();
    AddTallies(summaries, judged.judgement);
    for (const Summary& summary : summaries) {
      judged.judgement.weighted_rows += summary.weighted_rows;
      judged.judgement.nan_empty_rows += summary.nan_empty_rows;
    }
    return noisy;
  }

  // The CPU's oracle says what is wrong with it, and where.
  [[noreturn]] void RefuseTile(const RowTile& tile, const Standard& standard) const {
    RequireOnHost(Problem(), Outputs());
    const TileBudget budget(Problem(), tile, standard.contract, standard.form, Tier::kBound, 1);
    Refuse("a query, key, value or score of request {} is not finite", tile.request);
  }

  const Gpu& gpu_;
  DeviceCall call_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<TileJudge> MakeCudaJudge(const Gpu& gpu, const AttentionProblem& problem,
                                         const StoredOutputs& outputs) {
  return std::make_unique<cuda::CudaJudge>(gpu, problem, outputs);
}

std::optional<ErrorStudy> StudyOnGpu(const Gpu& gpu, const AttentionProblem& problem,
                                     const AttentionProblem* model, std::span<const RowTile> tiles,
                                     const StoredOutputs& outputs, const Contract& contract,
                                     Dequantization form) {
  using namespace cuda;
  const int64_t elements = std::ssize(tiles) * kTileRows * problem.value_width;
  const DeviceArray<double> reference(gpu, elements);
  const DeviceArray<uint32_t> ulps(gpu, 2 * elements);
  const DeviceArray<StudiedRow> rows(gpu, tiles.size() * kTileRows);
  const DeviceArray<float> quantiles(gpu, 4);
  rows.Clear();  // Their padding is fetched too.
  const std::vector<WantedRows> all = EveryRow(tiles);
  const auto run = [&](const AttentionProblem& own, bool keeps_reference, bool compares) {
    const DeviceCall call(gpu, own, outputs);
    Waves waves(call, all, {contract, form, Tier::kBound}, Job::kReference);
    waves.Common().study = {reference.Start(),
                            {ulps.Start(), ulps.Start() + elements},
                            rows.Start(),
                            quantiles.Start(),
                            elements};
    waves.ForEach([&] {
      if (keeps_reference) waves.LaunchBlockForEachSlot("KeepReference");
      if (!compares) return;
      waves.Common().rounds_weights = true;
      waves.SumValues();
      waves.Common().rounds_weights = false;
      waves.LaunchBlockForEachSlot("CompareWithReference");
    });
    if (compares) gpu.Launch({"FindQuantiles", 4, kWideThreads, &waves.Common(), true});
  };
  run(problem, true, model == nullptr);
  if (model != nullptr) run(*model, false, true);

  ErrorStudy study;
  const std::array figures = {&study.measured, &study.predicted};
  for (const StudiedRow& row : rows.Fetch()) {
    if (!row.counts) continue;
    ++study.rows;
    for (size_t i = 0; i < figures.size(); ++i) {
      figures[i]->rms += row.squared_error[i];
      figures[i]->gain += row.gain[i];
    }
  }
  if (study.rows == 0) return std::nullopt;
  const std::vector<float> found = quantiles.Fetch();
  const auto count = static_cast<double>(study.rows);
  for (size_t i = 0; i < figures.size(); ++i) {
    *figures[i] = {std::sqrt(figures[i]->rms / count), figures[i]->gain / count, found[2 * i],
                   found[2 * i + 1]};
  }
  return study;
}

}  // namespace lastbit
