#include "verify/api/in_place.h"

#include <utility>

#include "support/gpu.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

// The resolver reads these, more than once, and the CPU forms queries.
bool IsReadOnHost(std::string_view name, const Tensor& tensor, const Contract& contract) {
  if (name == "q" || name == "q_nope" || name == "q_pe") return contract.query != QueryForm();
  if (tensor.dtype == DType::kI32 || tensor.dtype == DType::kI64) return true;
  return tensor.Rank() < 2 || name == "lse" || name == "mask" || name == "bias";
}

// Runs an errand on another stream when the host would first wait for a kernel.
class GpuWithErrand final : public Gpu {
 public:
  GpuWithErrand(const Gpu& gpu, std::function<void(const Gpu&)> errand)
      : gpu_(gpu), beside_(gpu.Beside()), errand_(std::move(errand)) {}

  std::shared_ptr<std::byte> Allocate(size_t bytes) const override { return gpu_.Allocate(bytes); }
  void Clear(std::byte* start, size_t bytes) const override { gpu_.Clear(start, bytes); }
  void Upload(std::span<const std::byte> from, std::byte* to) const override {
    gpu_.Upload(from, to);
  }
  void Fetch(const std::byte* from, std::span<std::byte> to) const override {
    if (launched_ && errand_) std::exchange(errand_, nullptr)(*beside_);
    gpu_.Fetch(from, to);
  }
  void Launch(const KernelLaunch& launch) const override {
    launched_ = true;
    gpu_.Launch(launch);
  }
  std::unique_ptr<Gpu> Beside() const override { return gpu_.Beside(); }

 private:
  const Gpu& gpu_;
  std::unique_ptr<Gpu> beside_;
  mutable std::function<void(const Gpu&)> errand_;
  mutable bool launched_ = false;
};

// Nothing if the case is refused. Its verdict says why.
std::optional<ErrorStudy> EarlyStudy(Case source, const Profile& profile, const Gpu& stream) {
  for (auto& [name, tensor] : source.tensors) {
    if (tensor.gpu != nullptr) tensor.gpu = &stream;
  }
  try {
    return OpNamed(source.OpName()).Study(source, {}, profile);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<Passed> PassInPlace(Case source, std::span<const std::string> on_gpu,
                                  const Profile& profile, Tier tier, const Execution& execution) {
  if (execution.gpu == nullptr) return std::nullopt;
  // Most cases pass and have no dequantisation, so the study is made for that while the GPU judges.
  Passed passed;
  const GpuWithErrand gpu(*execution.gpu, [&](const Gpu& beside) {
    passed.study = EarlyStudy(source, profile, beside);
  });
  for (const std::string& name : on_gpu) {
    Tensor& tensor = source.tensors.at(name);
    tensor.gpu = execution.gpu;
    if (IsReadOnHost(name, tensor, profile.contract)) tensor = Contiguous(tensor);
  }
  passed.result = VerifyCase(source, profile, tier, {execution.threads, execution.progress, &gpu});
  if (passed.result.verdict != Verdict::kPass) return std::nullopt;
  if (passed.study && passed.result.dequantization.empty()) return passed;
  try {
    passed.study = OpNamed(source.OpName()).Study(source, passed.result, profile);
  } catch (const OutOfGpuMemory&) {
    return std::nullopt;
  }
  return passed;
}

}  // namespace lastbit
