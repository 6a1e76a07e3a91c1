// Runs the CUDA judge's own source on the CPU, with a fiber for each thread. It tests the kernels'
// indexing, barriers and arithmetic, and the host's planning. It says nothing of the instructions
// themselves, which stand-ins replace.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "support/gpu.h"

namespace lastbit::test {

class SimulatedGpu final : public Gpu {
 public:
  explicit SimulatedGpu(size_t largest_allocation = SIZE_MAX) noexcept
      : largest_allocation_(largest_allocation) {}

  // Memory starts out as NaN, and is followed by a guard that must stay so.
  std::shared_ptr<std::byte> Allocate(size_t bytes) const override;
  void Clear(std::byte* start, size_t bytes) const override;
  void Upload(std::span<const std::byte> from, std::byte* to) const override;
  void Fetch(const std::byte* from, std::span<std::byte> to) const override;
  void Launch(const KernelLaunch& launch) const override;

  std::unique_ptr<Gpu> Beside() const override { return std::make_unique<SimulatedGpu>(); }

  size_t LargestGiven() const { return largest_given_; }

 private:
  size_t largest_allocation_;
  mutable size_t largest_given_ = 0;
};

struct SimulatedKernel {
  int threads;
  void (*body)(const void* argument);
};
std::map<std::string, SimulatedKernel>& SimulatedKernels();

// For the kernels.
int SimulatedThread();
int SimulatedBlock();
// Each warp runs all the way to the next barrier before another starts, and each lane to the next
// exchange, so a missing one changes the result.
void SimulatedBarrier();
// Waits until every lane of the warp has given `bytes` of its own. Returns them all, kExchangeBytes
// apart, until the lane next exchanges.
inline constexpr size_t kExchangeBytes = 512;
const std::byte* ExchangeInWarp(const void* own, size_t bytes);

}  // namespace lastbit::test
