#include "tests/cuda_judge/comparison.h"

#include <gtest/gtest.h>

#include <cmath>
#include <iostream>

#include "emulator/attention/replay.h"
#include "tests/helpers/hostile_case.h"
#include "tests/helpers/other_storage.h"
#include "tests/helpers/random_recipe.h"
#include "tests/helpers/random_rules.h"
#include "verify/ops/attention/judge.h"
#include "verify/ops/registry.h"
#include "verify/profile/narrowest_contract.h"
#include "verify/report/text_report.h"

namespace lastbit::test {
namespace {

// Ratios under `floor` are the two references' own noise.
double Distance(double one, double other, double floor = 0) {
  if (one == other) return 0;
  if (!std::isfinite(one) || !std::isfinite(other)) return INFINITY;
  return std::fabs(one - other) / std::max({std::fabs(one), std::fabs(other), floor});
}

// Of the gain and then the scale, downward and upward, as shares of the factor.
std::array<double, 4> CaseAllowances(const Case& call, const Profile& profile, const Gpu* gpu) {
  const AttentionProblem problem = ResolveAttention(call, profile.contract.conventions);
  const StoredOutputs outputs = ResolveOutputs(call, problem);
  const std::vector<RowTile> tiles = RowTiles(problem);
  std::vector<WantedRows> wanted;
  for (const RowTile& tile : tiles) wanted.push_back({&tile, 0});
  const Standard standard = {profile.contract, Dequantization::kExact, Tier::kTight};
  const std::vector<JudgedRow> rows =
      MakeJudge(problem, outputs, nullptr)->JudgeRows(tiles, standard, {}).rows;
  for (WantedRows& own : wanted) {
    for (int lane = 0; lane < own.tile->size; ++lane)
      own.lanes |= rows[own.tile->rows[lane]].pooled ? 1U << lane : 0;
  }
  RowTrendBudgets sums;
  MakeJudge(problem, outputs, gpu)
      ->MeasureTrends(wanted, standard, 1, [&](const RowTile&, int, const RowTrendBudgets& row) {
        for (int i = 0; i < kTrends; ++i) sums[i].Add(row[i]);
      });
  std::array<double, 4> shares = {};
  for (int i = 0; i < 4; ++i) {
    // A test that could not see a factor of 2 has nothing but noise to compare.
    shares[i] = Smaller(sums[i / 2].Allowance(i % 2 == 0 ? -1 : 1) / sums[i / 2].signal, 1.0);
  }
  return shares;
}

void RecordSplits(Case& source, Random& random) {
  std::vector<int64_t> offsets = {0};
  std::vector<int64_t> starts;
  for (const Request& request : ResolveAttention(source, {}).requests) {
    const int64_t step = std::max<int64_t>(request.length / random.Pick({1, 2, 7}), 1);
    for (int64_t start = 0; start < std::max<int64_t>(request.length, 1); start += step)
      starts.push_back(start);
    offsets.push_back(std::ssize(starts));
  }
  source.tensors["kv_split_indptr"] = TensorOfIntegers({std::ssize(offsets)}, offsets);
  source.tensors["kv_split_starts"] = TensorOfIntegers({std::ssize(starts)}, starts);
}

// In a way that one of the tests is there to find.
void Spoil(const AttentionProblem& problem, Random& random, AttentionOutputs& outputs) {
  const auto size =
      static_cast<float>(problem.query_format.UnitRoundoff()) * random.Pick({1.0F, 2.0F, 4.0F});
  const int64_t way = random.Between(0, 3);
  for (float& out : outputs.out) {
    if (way == 0) out *= 1 + size;
    if (way == 1) out *= random.Chance(0.5) ? 1 + size : 1 - size;
  }
  if (way == 2)
    outputs.out[random.Between(0, std::ssize(outputs.out) - 1)] = random.Pick({1.0F, NAN});
  if (way == 3 && !outputs.lse.empty()) outputs.lse.back() += 8 * size;
}

}  // namespace

JudgeComparison::~JudgeComparison() {
  for (const Verdict verdict : AllOf<Verdict>())
    std::cout << Text("{} {}, ", Seen(verdict), Name(verdict));
  std::cout << Text("and worst ratios at most {:.3f}% apart ({})\n", 100 * furthest_,
                    furthest_name_);
}

void JudgeComparison::Verdicts(const Case& call, const Profile& profile, Tier tier,
                               const std::string& name) {
  const CaseResult cpu = VerifyCase(call, profile, tier, {});
  const CaseResult cuda = VerifyCase(call, profile, tier, {.gpu = &gpu_});
  const double distance = Distance(cpu.worst_ratio, cuda.worst_ratio, 1e-4);
  const bool judged = cpu.verdict != Verdict::kError && cpu.verdict != Verdict::kSkipped;
  const bool same =
      judged ? cuda.judge == JudgeKind::kCuda && distance <= 0.01 : cpu.summary == cuda.summary;
  const std::lock_guard lock(mutex_);
  EXPECT_TRUE(cpu.verdict == cuda.verdict && same)
      << Text("{}: {} and {}\n{}{}", name, cpu.worst_ratio, cuda.worst_ratio, CaseText(cpu),
              CaseText(cuda));
  ++seen_[static_cast<size_t>(cpu.verdict)];
  if (distance <= furthest_) return;
  furthest_ = distance;
  furthest_name_ = name;
}

void JudgeComparison::Trends(const Case& call, const Profile& profile, const std::string& name) {
  const std::array<double, 4> cpu = CaseAllowances(call, profile, nullptr);
  const std::array<double, 4> cuda = CaseAllowances(call, profile, &gpu_);
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < cpu.size(); ++i) {
    EXPECT_LE(Distance(cpu[i], cuda[i]), 0.01)
        << Text("{}, allowance {}: {} and {}", name, i, cpu[i], cuda[i]);
  }
}

DrawnCall DrawCall(int64_t seed, int64_t longest) {
  Random random(seed, "judges");
  HostileShape shape = RandomShape(random);
  for (int64_t& length : shape.lengths) length = length > longest ? longest - length % 64 : length;
  if (shape.lengths.front() <= 300 && shape.heads <= 5) shape.tokens = random.Pick({1, 3, 9});
  Case source = HostileCase(shape, random);
  if (random.Chance(0.4)) source = WithOtherStorage(std::move(source), random);
  if (random.Chance(0.4)) AddRandomRules(source, random);
  Recipe recipe = RandomRecipe(random);
  const bool records_splits = random.Chance(0.3);
  if (records_splits) RecordSplits(source, random);
  if (random.Chance(0.25)) DrawShortcuts(random, recipe);
  if (source.Require("q").dtype == DType::kE4m3) recipe.matrix_unit = MatrixUnit::kHopperWgmma;

  const AttentionProblem problem = ResolveAttention(source, {});
  AttentionOutputs outputs = Replay(problem, recipe, {});
  if (random.Chance(0.5)) Spoil(problem, random, outputs);
  DrawnCall drawn = {WithOutputs(source, problem, outputs), {}};
  drawn.profile.contract =
      random.Chance(0.5) ? GenericContractFor(recipe) : NarrowestContract(recipe, records_splits);
  return drawn;
}

}  // namespace lastbit::test
