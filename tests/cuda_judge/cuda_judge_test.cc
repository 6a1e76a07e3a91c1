#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <map>
#include <set>

#include "emulator/attention/resolve.h"
#include "emulator/case/case_file.h"
#include "tests/cuda_judge/comparison.h"
#include "tests/cuda_judge/simulated_gpu.h"
#include "tests/helpers/data.h"
#include "tests/helpers/small_cases.h"
#include "verify/engine/digest.h"
#include "verify/ops/attention/cuda/compiler.h"
#include "verify/ops/attention/cuda/driver.h"
#include "verify/ops/registry.h"
#include "verify/run/emulated_kernel.h"
#include "verify/run/run_trial.h"

namespace lastbit::test {
namespace {

void CompareDrawnCalls(const Gpu& gpu, int64_t usual_trials, int64_t longest, int threads) {
  const int64_t first = test::Setting("LASTBIT_FIRST_TRIAL", 0);
  const int64_t trials = test::Setting("LASTBIT_TRIALS", usual_trials);
  JudgeComparison comparison(gpu);
  ParallelFor(trials, threads, [&](int64_t i) {
    const auto [call, profile] = DrawCall(first + i, test::Setting("LASTBIT_LONGEST", longest));
    const std::string name = Text("trial {}, {}", first + i, call.name);
    comparison.Verdicts(call, profile, (first + i) % 4 == 0 ? Tier::kBound : Tier::kTight, name);
    if ((first + i) % 4 == 0) comparison.Trends(call, profile, name);
  });
  EXPECT_GE(comparison.Seen(Verdict::kPass), trials / 4);
  EXPECT_GE(comparison.Seen(Verdict::kFail), trials / 8);
}

// One completed call of each attention op, in each layout and cache format.
std::vector<Case> SmallCalls() {
  const Profile profile = ParseProfile(std::string(kSmallProfile), "small");
  std::vector<Case> calls;
  for (const Case& inputs : SmallCases({.keys = 70, .heads = 3})) {
    if (CacheFormOf(inputs.OpName()))
      calls.push_back(OpNamed(inputs.OpName()).Emulate(inputs, profile, {}));
  }
  return calls;
}

// Each tensor starts `offset` bytes into memory of its own.
Case OnGpu(Case call, const Gpu& gpu, size_t offset) {
  for (auto& [name, tensor] : call.tensors) {
    const std::span<const std::byte> extent = tensor.Extent();
    const std::shared_ptr<std::byte> copy = gpu.Allocate(extent.size() + offset);
    gpu.Upload(extent, copy.get() + offset);
    tensor = {tensor.dtype,   tensor.shape,
              tensor.strides, copy.get() + offset + (tensor.data - extent.data()),
              copy,           &gpu};
  }
  return call;
}

void ExpectCloseFigures(const ErrorFigures& one, const ErrorFigures& other) {
  EXPECT_NEAR(one.rms, other.rms, 1e-3 * one.rms);
  EXPECT_NEAR(one.gain, other.gain, 1e-3 * one.rms);
  EXPECT_NEAR(one.median_ulps, other.median_ulps, 1e-2 * one.median_ulps + 1e-6);
  EXPECT_NEAR(one.p99_ulps, other.p99_ulps, 1e-2 * one.p99_ulps + 1e-6);
}

void CompareSmallCallsInPlace(const Gpu& gpu) {
  const Profile profile = LoadProfile("generic");
  JudgeComparison comparison(gpu);
  size_t offset = 0;
  for (const Case& call : SmallCalls()) {
    SCOPED_TRACE(call.name);
    comparison.Verdicts(call, profile, Tier::kTight, call.name);
    const CaseResult uploaded = VerifyCase(call, profile, Tier::kTight, {.gpu = &gpu});
    const Case in_place = OnGpu(call, gpu, offset ^= 2);
    const CaseResult result = VerifyCase(in_place, profile, Tier::kTight, {.gpu = &gpu});
    ASSERT_EQ(result.verdict, Verdict::kPass) << result.summary;
    EXPECT_EQ(result.row_ratios, uploaded.row_ratios);

    const ErrorStudy cpu = OpNamed(call.OpName()).Study(call, result, profile).value();
    const ErrorStudy cuda = OpNamed(call.OpName()).Study(in_place, result, profile).value();
    EXPECT_EQ(cpu.rows, cuda.rows);
    ExpectCloseFigures(cpu.measured, cuda.measured);
    ExpectCloseFigures(cpu.predicted, cuda.predicted);
  }
  EXPECT_GE(comparison.Seen(Verdict::kPass), 8);
}

TEST(SimulatedCudaJudge, AgreesWithTheCpuOnHostileCalls) {
  CompareDrawnCalls(SimulatedGpu(), 32, 200, 1);
}

TEST(SimulatedCudaJudge, ReadsEveryLayoutInPlace) { CompareSmallCallsInPlace(SimulatedGpu()); }

// One key takes nearly all the weight and has a value of zero, so the budget comes from weights
// that are too light to count in quanta. The row is also long enough to be measured in stretches.
TEST(SimulatedCudaJudge, AgreesWhereOnlyLightWeightsHaveValues) {
  constexpr int64_t kKeys = 1100;
  constexpr int64_t kWidth = 16;
  Random random(0, "light weights");
  std::vector<float> keys(kKeys * kWidth);
  std::vector<float> values(kKeys * kWidth);
  for (int64_t i = kWidth; i < kKeys * kWidth; ++i)
    values[i] = static_cast<float>(random.Between(-100, 100));
  // Scores alternate between two bands that keep them out of the heavy key's classes.
  for (int64_t key = 1; key < kKeys; ++key) {
    keys[key * kWidth] = key % 2 == 0 ? 0 : 0.25F;
    keys[key * kWidth + 1] = static_cast<float>(random.Between(0, 127)) * 0x1p-10F;
    keys[key * kWidth + 2] = static_cast<float>(random.Between(0, 127)) * 0x1p-17F;
  }
  keys[0] = 30;
  const Tensor one_query = TensorOfIntegers({2}, std::array<int64_t, 2>{0, 1});
  Case inputs;
  inputs.metadata = {{"op", "attention"}, {"sm_scale", "1"}};
  inputs.tensors = {{"q", TensorOfValues(kBf16, {1, 1, kWidth}, std::vector<float>(kWidth, 1))},
                    {"k", TensorOfValues(kBf16, {kKeys, 1, kWidth}, keys)},
                    {"v", TensorOfValues(kBf16, {kKeys, 1, kWidth}, values)},
                    {"qo_indptr", one_query},
                    {"kv_indptr", TensorOfIntegers({2}, std::array<int64_t, 2>{0, kKeys})}};
  const Profile profile = LoadProfile("generic");
  Case call = OpNamed("attention").Emulate(inputs, profile, {});
  call.tensors.erase("lse");

  const SimulatedGpu gpu;
  JudgeComparison comparison(gpu);
  comparison.Verdicts(call, profile, Tier::kTight, "light weights");
  comparison.Trends(call, profile, "light weights");
  EXPECT_EQ(comparison.Seen(Verdict::kPass), 1);
}

TEST(SimulatedCudaJudge, WorksInPiecesOrElseLeavesTheCaseToTheCpu) {
  const Case call = SmallCalls().front();
  const Profile profile = LoadProfile("generic");
  const auto judge = [&](const Gpu& gpu) {
    return VerifyCase(call, profile, Tier::kBound, {.gpu = &gpu});
  };
  const SimulatedGpu ample;
  const CaseResult whole = judge(ample);
  const CaseResult pieces = judge(SimulatedGpu(ample.LargestGiven() - 1));
  EXPECT_EQ(pieces.judge, JudgeKind::kCuda);
  EXPECT_EQ(pieces.row_ratios, whole.row_ratios);
  for (const size_t bytes : {size_t{0}, ample.LargestGiven() / 4}) {
    const CaseResult left = judge(SimulatedGpu(bytes));
    EXPECT_EQ(left.verdict, Verdict::kPass);
    EXPECT_EQ(left.judge, JudgeKind::kCpu);
    EXPECT_NE(Join(left.notes, " ").find("too little free memory"), std::string::npos);
  }
}

TEST(SimulatedCudaJudge, RefusesOperandsThatAreNotFiniteAsTheCpuDoes) {
  const SimulatedGpu gpu;
  JudgeComparison comparison(gpu);
  const Case call = SmallCalls().front();
  for (const char* name : {"q", "kv_cache"}) {
    Case spoilt = call;
    const Tensor& tensor = call.Require(name);
    spoilt.tensors[name] = TensorOfValues(*FormatOf(tensor.dtype), tensor.shape,
                                          std::vector<float>(tensor.Size(), NAN));
    comparison.Verdicts(spoilt, LoadProfile("generic"), Tier::kTight, name);
  }
  EXPECT_EQ(comparison.Seen(Verdict::kError), 2);
}

TEST(SimulatedCudaJudge, IsNeededForProductionSizes) {
  const Profile profile = LoadProfile("generic");
  const std::unique_ptr<Kernel> kernel = MakeEmulatedKernel(profile, std::nullopt, 1);
  const Abilities& variant = kernel->Variants().front();
  int skipped = 0;
  for (const Trial& trial : OpNamed(variant.op).Suite(variant, profile, SuiteSize::kFull, 0)) {
    if (!trial.id.starts_with("production-")) continue;
    const CaseResult result = RunTrial(*kernel, trial, profile, Tier::kTight, {}).result;
    EXPECT_EQ(result.verdict, Verdict::kSkipped);
    skipped += result.summary.ends_with("use --judge cuda") ? 1 : 0;
  }
  EXPECT_EQ(skipped, 4);
}

// The simulation compiles none of the instructions, and Ampere has other ones than Hopper.
TEST(CudaJudgeSource, CompilesForAmpereAndHopper) {
  for (const int architecture : {80, 90}) {
    std::string code;
    const std::string refusal = RefusalOf([&] { code = cuda::Compile({architecture, 13, ""}); });
    if (refusal.starts_with("it needs NVRTC")) GTEST_SKIP() << refusal;
    EXPECT_TRUE(code.starts_with("\177ELF")) << refusal;
  }
}

class CudaJudge : public testing::Test {
 protected:
  void SetUp() override {
    const std::string refusal = RefusalOf([&] { gpu_ = OpenGpu({}); });
    if (gpu_ == nullptr) GTEST_SKIP() << refusal;
  }

  std::unique_ptr<Gpu> gpu_;
};

TEST_F(CudaJudge, AgreesWithTheCpuOnHostileCalls) {
  CompareDrawnCalls(*gpu_, 1000, INT64_MAX, AvailableThreads());
}

TEST_F(CudaJudge, ReadsEveryLayoutInPlace) { CompareSmallCallsInPlace(*gpu_); }

// LASTBIT_CASES names a folder of further case files.
TEST_F(CudaJudge, AgreesWithTheCpuOnEveryCaptureAndRepeatsItself) {
  std::vector<std::string> paths = Captures();
  std::ranges::copy(VariantCaptures(), std::back_inserter(paths));
  if (const char* folder = std::getenv("LASTBIT_CASES")) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.path().extension() == ".safetensors") paths.push_back(entry.path());
    }
  }
  JudgeComparison comparison(*gpu_);
  ParallelFor(std::ssize(paths), AvailableThreads(), [&](int64_t i) {
    const Case call = LoadCase(paths[i]);
    if (!CacheFormOf(call.OpName())) return;
    for (const Profile& profile : {ProfileFor(call, std::nullopt), LoadProfile("generic")}) {
      for (const Tier tier : {Tier::kBound, Tier::kTight})
        comparison.Verdicts(call, profile, tier, paths[i]);
    }
    const auto ratios = [&] {
      return VerifyCase(call, LoadProfile("generic"), Tier::kTight, {.gpu = gpu_.get()}).row_ratios;
    };
    EXPECT_EQ(ratios(), ratios()) << paths[i];
  });
  EXPECT_GT(comparison.Seen(Verdict::kPass), 40);
}

// The kernels that share one suite.
struct KernelGroup {
  std::string contract;
  size_t variant;
  std::vector<std::optional<CatalogueEntry>> faults;
};

// Compares the judges on every `stride`th trial from `first` on. A fault that changes nothing in a
// call leaves nothing new to compare.
void CompareOnSuite(const KernelGroup& group, int64_t first, int64_t stride,
                    JudgeComparison& comparison) {
  const Profile profile = LoadProfile(group.contract);
  std::vector<std::unique_ptr<Kernel>> kernels;
  for (const auto& fault : group.faults) kernels.push_back(MakeEmulatedKernel(profile, fault, 1));
  const Abilities& variant = kernels.front()->Variants().at(group.variant);
  const Op& op = OpNamed(variant.op);
  if (!CacheFormOf(variant.op)) return;
  const std::vector<Trial> trials = op.Suite(variant, profile, SuiteSize::kQuick, 0);
  for (int64_t i = first; i < std::ssize(trials); i += stride) {
    if (!trials[i].make) continue;
    const std::vector<Case> inputs = trials[i].make();
    std::set<std::pair<uint64_t, uint64_t>> compared;
    for (size_t k = 0; k < kernels.size(); ++k) {
      for (const CallOutcome& call : kernels[k]->Run(inputs, trials[i].mode)) {
        if (call.status != CallOutcome::Status::kRan) continue;
        Digest given;
        Digest returned;
        op.AddToDigests(call.completed, profile, given, returned);
        if (!compared.emplace(given.Value(), returned.Value()).second) continue;
        const std::string fault =
            group.faults[k] ? group.faults[k]->planted.Spelling() : "no fault";
        comparison.Verdicts(call.completed, profile, Tier::kTight,
                            Text("{} with {}", trials[i].id, fault));
      }
    }
  }
}

// Of each group's trials, one in LASTBIT_STRIDE is run, from LASTBIT_FIRST_TRIAL on.
void CompareOnSuites(const Gpu& gpu, const std::vector<KernelGroup>& groups, int64_t usual_stride) {
  const int64_t first = test::Setting("LASTBIT_FIRST_TRIAL", 0);
  const int64_t stride = test::Setting("LASTBIT_STRIDE", usual_stride);
  const int64_t shards = 4 * AvailableThreads();
  JudgeComparison comparison(gpu);
  ParallelFor(std::ssize(groups) * shards, AvailableThreads(), [&](int64_t i) {
    CompareOnSuite(groups[i / shards], first + i % shards * stride, shards * stride, comparison);
  });
  EXPECT_GT(comparison.Seen(Verdict::kPass), 0);
}

TEST_F(CudaJudge, AgreesWithTheCpuOnTheQuickSuite) {
  std::vector<KernelGroup> groups;
  const std::unique_ptr<Kernel> kernel =
      MakeEmulatedKernel(LoadProfile("generic"), std::nullopt, 1);
  for (size_t i = 0; i < kernel->Variants().size(); ++i)
    groups.push_back({"generic", i, {std::nullopt}});
  CompareOnSuites(*gpu_, groups, 1);
}

TEST_F(CudaJudge, AgreesWithTheCpuUnderEachFault) {
  std::map<std::pair<std::string, size_t>, KernelGroup> by_suite;
  for (const CatalogueEntry& entry : Catalogue()) {
    const Fault& fault = *entry.planted.fault;
    if (!CacheFormOf(entry.model->Variants().at(fault.kernel_variant).op)) continue;
    const KernelGroup empty = {fault.contract, 0, {}};
    by_suite.try_emplace({fault.contract, fault.kernel_variant}, empty)
        .first->second.faults.emplace_back(entry);
  }
  std::vector<KernelGroup> groups;
  for (const auto& [suite, group] : by_suite) groups.push_back(group);
  std::ranges::stable_sort(groups, std::greater(),
                           [](const KernelGroup& group) { return group.faults.size(); });
  CompareOnSuites(*gpu_, groups, 8);
}

}  // namespace
}  // namespace lastbit::test
