#include "verify/api/in_place.h"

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

}  // namespace

std::optional<Passed> PassInPlace(Case source, std::span<const std::string> on_gpu,
                                  const Profile& profile, Tier tier, const Execution& execution) {
  for (const std::string& name : on_gpu) {
    Tensor& tensor = source.tensors.at(name);
    tensor.gpu = execution.gpu;
    if (IsReadOnHost(name, tensor, profile.contract)) tensor = Contiguous(tensor);
  }
  Passed passed = {VerifyCase(source, profile, tier, execution), {}};
  if (passed.result.verdict != Verdict::kPass) return std::nullopt;
  try {
    passed.study = OpNamed(source.OpName()).Study(source, passed.result, profile);
  } catch (const OutOfGpuMemory&) {
    return std::nullopt;
  }
  return passed;
}

}  // namespace lastbit
