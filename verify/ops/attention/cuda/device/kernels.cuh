// All of the judge's kernels. instructions.cuh, or what stands in for it, must come first.
#pragma once

#include "verify/ops/attention/cuda/device/allowances.cuh"
#include "verify/ops/attention/cuda/device/pages.cuh"
#include "verify/ops/attention/cuda/device/scores.cuh"
#include "verify/ops/attention/cuda/device/study.cuh"
#include "verify/ops/attention/cuda/device/tests.cuh"
#include "verify/ops/attention/cuda/device/trends.cuh"
#include "verify/ops/attention/cuda/device/weights.cuh"
