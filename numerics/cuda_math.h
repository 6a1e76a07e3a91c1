// CUDA's math library without fast-math, bit for bit. Triton's tl.log is the same logf.
#pragma once

namespace lastbit {

// expf: an exact reduction, then the special-function unit. Error under 2 ulp.
float CudaExpf(float x);

// logf and log2f: polynomials, not the special-function unit. Error under 1 ulp.
float CudaLogf(float x);
float CudaLog2f(float x);

}  // namespace lastbit
