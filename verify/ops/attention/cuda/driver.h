// A real GPU, through NVIDIA's driver, which is loaded only when one is asked for.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "support/gpu.h"

namespace lastbit {

struct GpuChoice {
  int ordinal = 0;
  uintptr_t stream = 0;
  std::string nvrtc_folders = {};  // With colons between. LASTBIT_NVRTC adds more.
};

// The first call for a device loads the judge's kernels. Refuses, saying why, if it cannot run
// them.
std::unique_ptr<Gpu> OpenGpu(const GpuChoice& choice);

}  // namespace lastbit
