// Include before <hwy/foreach_target.h>: selects the targets of support/simd.h, and dispatches.
#pragma once

#include "support/simd.h"

#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_EMU128 | HWY_SCALAR))
#define HWY_COMPILE_ALL_ATTAINABLE
#define LASTBIT_DISPATCH(function)                              \
  (ActiveSimdTarget() == SimdTarget::kAvx512 ? N_AVX3::function \
   : ActiveSimdTarget() == SimdTarget::kAvx2 ? N_AVX2::function \
                                             : HWY_STATIC_DISPATCH(function))
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#define LASTBIT_DISPATCH(function) HWY_STATIC_DISPATCH(function)
#endif
