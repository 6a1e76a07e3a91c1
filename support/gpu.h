// One stream of a GPU that can run the CUDA judge's kernels. Work is done in the order given.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "support/error.h"

namespace lastbit {

class OutOfGpuMemory : public InputError {
 public:
  using InputError::InputError;
};

struct KernelLaunch {
  const char* kernel;
  int64_t blocks;
  int threads;
  const void* argument;
  bool urgent = false;  // Its blocks go ahead of those that other streams have waiting.
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  // Aligned to 256 bytes. It may be let go while work that uses it is still under way.
  virtual std::shared_ptr<std::byte> Allocate(size_t bytes) const = 0;
  virtual void Clear(std::byte* start, size_t bytes) const = 0;
  virtual void Upload(std::span<const std::byte> from, std::byte* to) const = 0;
  // Waits for all earlier work.
  virtual void Fetch(const std::byte* from, std::span<std::byte> to) const = 0;
  virtual void Launch(const KernelLaunch& launch) const = 0;

  // Another stream, whose work follows all that this one has been given. Once it is let go, this
  // one's further work follows its own.
  virtual std::unique_ptr<Gpu> Beside() const = 0;
};

}  // namespace lastbit
