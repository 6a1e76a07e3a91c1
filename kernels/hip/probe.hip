// The AMD side of `lastbit probe`. A call's op is an instruction, which runs on the host tensor
// "registers" [threads, 12], or "architecture", whose answer is the call's message.
#include <memory>
#include <string_view>

#include "hip/check.h"
#include "hip/gfx942.h"
#include "lastbit/kernel.h"

namespace lastbit::kernels::hip {
namespace {

constexpr int kThreads = 64;

struct Registers {
  int64_t a[2];
  int64_t b[2];
  float c[4];
};

__global__ void MultiplyBf16(Registers* lanes) {
  Registers& lane = lanes[blockIdx.x * kThreads + threadIdx.x];
  Mfma(lane.c, lane.a[0], lane.b[0]);
}

enum class Operands { kFp16, kE4m3, kE5m2 };

template <Operands kOperands>
__global__ void Multiply(Registers* lanes) {
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Results = float __attribute__((ext_vector_type(4)));
  Registers& lane = lanes[blockIdx.x * kThreads + threadIdx.x];
  Results d{lane.c[0], lane.c[1], lane.c[2], lane.c[3]};
  if constexpr (kOperands == Operands::kFp16) {
    d = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, lane.a[0]),
                                              __builtin_bit_cast(Halves, lane.b[0]), d, 0, 0, 0);
  }
#ifndef __gfx90a__  // It has no fp8, and the command asks it for none.
  if constexpr (kOperands == Operands::kE4m3) {
    d = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(lane.a[0], lane.b[0], d, 0, 0, 0);
  } else if constexpr (kOperands == Operands::kE5m2) {
    d = __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(lane.a[0], lane.b[0], d, 0, 0, 0);
  }
#endif
  for (int i = 0; i < 4; ++i) lane.c[i] = d[i];
}

enum class Function { kExp2, kLog2, kReciprocal };

template <Function kFunction>
__global__ void Apply(Registers* lanes) {
  for (float& x : lanes[blockIdx.x * kThreads + threadIdx.x].c) {
    x = kFunction == Function::kExp2   ? Exp2(x)
        : kFunction == Function::kLog2 ? Log2(x)
                                       : Reciprocal(x);
  }
}

using Kernel = void (*)(Registers*);

Kernel KernelFor(std::string_view instruction) {
  if (instruction == "v_mfma_f32_16x16x16_bf16") return MultiplyBf16;
  if (instruction == "v_mfma_f32_16x16x16_f16") return Multiply<Operands::kFp16>;
  if (instruction == "v_mfma_f32_16x16x32_fp8_fp8") return Multiply<Operands::kE4m3>;
  if (instruction == "v_mfma_f32_16x16x32_bf8_bf8") return Multiply<Operands::kE5m2>;
  if (instruction == "v_exp_f32") return Apply<Function::kExp2>;
  if (instruction == "v_log_f32") return Apply<Function::kLog2>;
  if (instruction == "v_rcp_f32") return Apply<Function::kReciprocal>;
  throw std::invalid_argument("no probe for " + std::string(instruction));
}

void Run(Kernel kernel, const LastbitTensor& registers) {
  const size_t bytes = registers.shape[0] * sizeof(Registers);
  Registers* lanes = nullptr;
  Check(hipMalloc(&lanes, bytes));
  const std::unique_ptr<void, decltype(&hipFree)> owner(lanes, hipFree);
  Check(hipMemcpy(lanes, registers.data, bytes, hipMemcpyHostToDevice));
  kernel<<<registers.shape[0] / kThreads, kThreads>>>(lanes);
  Check(hipGetLastError());
  Check(hipMemcpy(registers.data, lanes, bytes, hipMemcpyDeviceToHost));
}

}  // namespace
}  // namespace lastbit::kernels::hip

int32_t lastbit_kernel_run(const LastbitCall* call) {
  namespace hip = lastbit::kernels::hip;
  try {
    if (std::string_view(call->op) == "architecture") {
      return lastbit_report(call, LASTBIT_OK, hip::CurrentDevice().gcnArchName);
    }
    const hip::Kernel kernel = hip::KernelFor(call->op);
    hip::Run(kernel, *lastbit_tensor(call, "registers"));
    return LASTBIT_OK;
  } catch (const std::exception& error) {
    return lastbit_report(call, LASTBIT_ERROR, error.what());
  }
}
