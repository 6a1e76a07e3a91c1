#include "support/simd.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>

namespace lastbit {
namespace {

SimdTarget Checked(SimdTarget target) {
  if (target > SupportedSimdTargets().back()) Refuse("this processor has no {}", Name(target));
  return target;
}

std::atomic<SimdTarget>& Active() {
  static std::atomic<SimdTarget> active = [] {
    const char* name = std::getenv("LASTBIT_SIMD");
    if (name == nullptr || *name == '\0') return SupportedSimdTargets().back();
    return Checked(Parse<SimdTarget>("LASTBIT_SIMD", name));
  }();
  return active;
}

}  // namespace

// Asking the compiler rather than Highway keeps the command free of Highway's shared library.
std::vector<SimdTarget> SupportedSimdTargets() {
  std::vector<SimdTarget> targets = {SimdTarget::kBaseline};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    targets.push_back(SimdTarget::kAvx2);
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      targets.push_back(SimdTarget::kAvx512);
    }
  }
#endif
  return targets;
}

SimdTarget ActiveSimdTarget() { return Active().load(std::memory_order_relaxed); }

void SetSimdTarget(SimdTarget target) { Active() = Checked(target); }

}  // namespace lastbit
