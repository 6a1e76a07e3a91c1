#pragma once

#include <hip/hip_runtime.h>

#include <stdexcept>
#include <string>

namespace lastbit::kernels::hip {

// Turns a failure of the HIP runtime into an exception.
inline void Check(hipError_t status) {
  if (status != hipSuccess) {
    throw std::runtime_error(std::string("HIP: ") + hipGetErrorString(status));
  }
}

inline hipDeviceProp_t CurrentDevice() {
  int device = 0;
  hipDeviceProp_t properties{};
  Check(hipGetDevice(&device));
  Check(hipGetDeviceProperties(&properties, device));
  return properties;
}

}  // namespace lastbit::kernels::hip
