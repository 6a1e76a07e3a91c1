// The choice of vector instructions. Every target gives the same bits.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

#include "support/larger.h"
#include "support/names.h"

namespace lastbit {

// `kBaseline` is whatever the compiler targets by default.
enum class SimdTarget { kBaseline, kAvx2, kAvx512 };
constexpr auto NamesOf(SimdTarget) { return Names("baseline", "avx2", "avx512"); }

// Narrowest first.
std::vector<SimdTarget> SupportedSimdTargets();

// The widest supported target, unless SetSimdTarget or the variable LASTBIT_SIMD chose another.
SimdTarget ActiveSimdTarget();
void SetSimdTarget(SimdTarget target);

#ifdef __x86_64__
template <typename Body>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq"), gnu::flatten]] void OnAvx512(
    const Body& body) {
  body();
}
template <typename Body>
[[gnu::target("avx2"), gnu::flatten]] void OnAvx2(const Body& body) {
  body();
}
#endif

// Runs plain loops over lanes, compiled for the active target. They give the same bits on each,
// because the compiler may neither fuse nor reorder.
template <typename Body>
void Vectorized(const Body& body) {
#ifdef __x86_64__
  if (ActiveSimdTarget() == SimdTarget::kAvx512) return OnAvx512(body);
  if (ActiveSimdTarget() == SimdTarget::kAvx2) return OnAvx2(body);
#endif
  body();
}

// Starts arrays on a cache line: a vector load that straddles two costs double.
template <typename T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  LineAllocator() = default;
  template <typename U>
  explicit LineAllocator(const LineAllocator<U>&) {}
  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* pointer, size_t) { operator delete(pointer, kAlignment); }
  bool operator==(const LineAllocator&) const = default;
};

template <typename T>
using Array = std::vector<T, LineAllocator<T>>;

}  // namespace lastbit
