// What NVRTC compiles, with every function taken for device code.
#include "verify/ops/attention/cuda/device/instructions.cuh"
// The rest needs those.
#include "numerics/format.cc"
#include "verify/ops/attention/cuda/device/kernels.cuh"
